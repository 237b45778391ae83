package oci

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// tunnelOwner returns the label of the attachment whose tunnel is in a namespace, or nothing.
func tunnelOwner(path string) (string, error) {
	a := new(reconcile.Attachment)
	defer a.Close()
	err := a.Enter(netns.Open(path))
	if errors.Is(err, netns.ErrGone) {
		return "", nil // It is the node's own, or the real runtime reports it.
	}
	if err != nil {
		return "", err
	}
	return a.TunnelOwner()
}

// needsTunnel is false only for a container that asks for none, need not, and joins none. A pod's infra container need not.
func (c *container) needsTunnel() (bool, error) {
	if c.values.Secret != "" || c.asksForTunnel() || c.config.RequireSecret && !c.isInfra() {
		return true, nil
	}
	path, _ := c.netns()
	if path == "" {
		return false, nil
	}
	owner, err := tunnelOwner(path)
	return owner != "", err
}

func (w *wrapper) create() error {
	c, err := w.readContainer(w.bundleDir())
	if err != nil {
		return err
	}
	if original := c.tunnelledOriginal(); original != "" && c.values.Secret == "" && !c.joinsTunnel() {
		return fmt.Errorf("this container has the name of a clone of %q, and podman has left that one's keybridge annotations out: "+
			"make it with podman run or podman create. If it is to run in clear, give it another name", original)
	}
	if len(c.annotations) > 0 {
		if err := removeItems(c.file(), "/hooks/createRuntime", isOwnHook); err != nil {
			return err
		}
	}
	needed, err := c.needsTunnel()
	if !needed || err != nil {
		return err
	}
	path, own := c.netns()
	switch {
	case w.verb != "create":
		return fmt.Errorf("%s would start the program before it has a tunnel: create the container anew, and start it", w.verb)
	case !own || isNodes(path):
		return errors.New("the host's network can have no tunnel: leave out --network host")
	case path == "" && c.values.Secret == "":
		return errNoSecret
	}
	if err := w.policy().checkNetAdmin(c.bundle); err != nil {
		return err
	}
	if w.isAuto {
		if err := w.checkFormer(); err != nil {
			return err
		}
	}
	if err := state.Dir(c.config.StateDir).Writable(); err != nil {
		return fmt.Errorf("the engine must run as root, or be a rootless podman: %w", err)
	}
	return dropNetRaw(c.file(), "/process/capabilities")
}

// isNodes recognises Docker's way to the host's network, which is to join it by a path.
func isNodes(path string) bool {
	joined, _ := os.Stat(path)
	own, _ := os.Stat("/proc/self/ns/net")
	return os.SameFile(joined, own)
}

var errNoSecret = errors.New("this container names no secret: add --annotation keybridge/secret=NAME. " +
	"If it is to run in clear, leave out keybridge's runtime and settings. Compose before 2.26 drops annotations: upgrade it")

func (w *wrapper) start() error {
	s, err := w.stateOf(w.id())
	if err != nil {
		return err
	}
	if s.Status != "created" {
		return w.callReal() // The real runtime refuses it.
	}
	b, err := readBundle(s.Bundle)
	if err == nil {
		err = w.protect(context.Background(), b, s)
	}
	if err != nil {
		return w.failStart(b, s, err)
	}
	return w.callReal()
}

// failStart leaves the container so that its engine can start it again. b may be nil.
func (w *wrapper) failStart(b *bundle, s containerState, cause error) error {
	// podman would never notice the end of a container that has not run. It keeps this runtime for the next start.
	if b != nil && b.isPodmans() {
		return errors.Join(cause, w.detach(s.ID))
	}
	// Docker gives up on a container whose start fails, as at a boot before the network is there. It restarts one that ends.
	isRetried := b != nil && fault.CodeOf(cause) == fault.TryAgain && b.dockerRestartsIt()
	if isRetried {
		printToStderrOf(s.Pid, "keybridge: "+fault.Message(cause))
	}
	// It must not be left for another runtime to start.
	killErr := w.real("kill", s.ID, "KILL").Run()
	detachErr := w.detach(s.ID)
	if isRetried && killErr == nil {
		return nil
	}
	return errors.Join(cause, killErr, detachErr)
}

// enter is for the verbs that work on a container that is there.
func (w *wrapper) enter() error {
	process := Option(w.rest, "process", "p")
	if w.verb == "exec" && process == "" {
		return errors.New("exec needs --process, as engines give it")
	}
	s, err := w.stateOf(w.id())
	if err != nil || s.Pid == 0 {
		return err
	}
	owner, err := tunnelOwner(s.netns())
	switch {
	case err != nil:
		return err
	case owner == "" && s.Status == "created":
		return w.checkUnstarted(s)
	case owner == "":
		return nil
	case w.verb == "checkpoint":
		return errors.New("a checkpoint would be restored without its tunnel: stop the container instead")
	}
	if err := w.policy().checkExec(s, process); err != nil {
		return err
	}
	return dropNetRaw(process, "/capabilities")
}

func (w *wrapper) checkUnstarted(s containerState) error {
	c, err := w.readContainer(s.Bundle)
	if err != nil {
		return err
	}
	needed, err := c.needsTunnel()
	if !needed || err != nil {
		return err
	}
	return errors.New("the container has not been started, and so has no tunnel yet: start it first")
}

// netns ends with the container's first process. The kill switch stays in the namespace even so, for
// as long as another container shares it.
func (s containerState) netns() string { return fmt.Sprintf("/proc/%d/ns/net", s.Pid) }

func (w *wrapper) delete() error {
	err := w.callReal()
	_, gone := w.stateOf(w.id())
	if err != nil && gone == nil {
		return err
	}
	// The agent or sync removes what stays, and the engine has no use for a container that it cannot delete.
	if failure := w.detach(w.id()); failure != nil {
		w.report(failure)
	}
	return err
}

func (w *wrapper) detach(id string) error {
	c, _ := w.policy().config()
	keys, err := w.policy().attachmentsOf(id)
	for _, key := range keys {
		attachment := runner.Attachment{CacheDir: filepath.Join(c.StateDir, ".cache")}
		attachment.ContainerID = id
		attachment.IfName = key.IfName
		attachment.List, err = w.policy().list(nil)
		if err == nil {
			err = attachment.Del(context.Background())
		}
	}
	return errors.Join(err, removePortHooks(state.Dir(c.StateDir), id))
}
