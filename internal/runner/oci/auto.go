package oci

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spelling"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/syspath"
)

// This file is the runtime keybridge-auto, which keybridgectl setup makes an engine's default. The engine runs a script, which calls
//
//	keybridge-runc keybridge-auto FORMER [ITS ARGUMENTS] ';' THE ENGINE'S ARGUMENTS
//
// FORMER is the engine's former default runtime. It runs all containers, and gets the calls for plain ones untouched.

// AutoName is the runtime's name, and that of its script.
const AutoName = "keybridge-auto"

// splitFormer takes the former runtime's command from the arguments. It is nil unless the script has called.
func splitFormer(args []string) (former, rest []string) {
	end := slices.Index(args, ";")
	if end < 2 || args[0] != AutoName {
		return nil, args
	}
	return args[1:end], args[end+1:]
}

// AsksForTunnel reports whether a container has an annotation of keybridge's or the variable for a secret, even if mistyped.
func AsksForTunnel(annotations map[string]string, environment []string) bool {
	for key := range annotations {
		if settings.IsAnnotation(key) {
			return true
		}
	}
	return slices.ContainsFunc(environment, func(variable string) bool {
		key, _, _ := strings.Cut(variable, "=")
		_, isSecret := spelling.Nearest(key, []string{secretVariable})
		return isSecret
	})
}

func (b *bundle) asksForTunnel() bool {
	if AsksForTunnel(b.spec.Annotations, b.spec.Process.Env) {
		return true
	}
	for _, variable := range b.variables() {
		if settings.IsNearMiss(variable.Key) {
			return readPolicy().environment
		}
	}
	return false
}

// isPlain reports whether a call is for a container that asks for no tunnel and joins none.
// No fault in runtime.json or the state folder makes it false.
func (w *wrapper) isPlain() bool {
	switch w.verb {
	case "create", "run", "restore":
		_ = os.Remove(w.plainMark())
		b, err := readBundle(w.bundleDir())
		if err != nil || b.asksForTunnel() || b.tunnelledOriginal() != "" || b.joinsTunnel() {
			return false
		}
		// A pod can get its tunnel between a member's create and its start.
		if w.verb == "create" && b.sandboxID() == "" {
			w.markPlain()
		}
	case "start", "exec", "checkpoint":
		return w.existingIsPlain()
	case "delete":
		_ = os.Remove(w.plainMark())
		// A pod's infra container asks for nothing, and yet holds the tunnel.
		keys, _ := w.policy().attachmentsOf(w.id())
		c, _ := w.policy().config()
		return len(keys) == 0 && len(hookFoldersOf(state.Dir(c.StateDir), w.id())) == 0
	}
	return true
}

// plainMark is the path of an empty file, which shows the script that it can start the container without this program.
// That saves half of the time that keybridge-auto adds to a start.
func (c commandLine) plainMark() string {
	return filepath.Join(runtimeDir(), AutoName, filepath.Base(c.id()))
}

// markPlain may fail. The start then comes here, and has the same outcome.
func (c commandLine) markPlain() {
	_ = os.Mkdir(filepath.Dir(c.plainMark()), 0o700)
	_ = os.WriteFile(c.plainMark(), nil, 0o600)
}

func (w *wrapper) existingIsPlain() bool {
	s, err := w.peekState(w.id())
	if err != nil {
		return false
	}
	b, err := readBundle(s.Bundle)
	if err != nil || b.asksForTunnel() {
		return false
	}
	if joined, _ := b.netns(); joined == "" {
		return true
	}
	if w.verb == "start" && b.sandboxID() != "" {
		holdOffTunnel(s.netns())
	}
	return !hasTunnel(s.netns())
}

// holdOffTunnel keeps another member of a pod from bringing a tunnel up while a plain one starts.
// The real runtime inherits the lock, and holds it until it ends.
func holdOffTunnel(path string) {
	fd, err := unix.Open(path, unix.O_RDONLY, 0)
	if err != nil {
		return
	}
	_ = unix.Flock(fd, unix.LOCK_SH) // A plain container starts even without it.
	if hasTunnel(path) {
		_ = unix.Close(fd) // The way with a tunnel takes the lock itself.
	}
}

func (b *bundle) joinsTunnel() bool {
	path, _ := b.netns()
	return path != "" && hasTunnel(path)
}

// hasTunnel is false for a namespace that this user cannot enter, since keybridge cannot have made a tunnel there for them.
func hasTunnel(path string) bool {
	ns, err := netns.Open(path)
	if err != nil {
		return false
	}
	defer ns.Close()
	// A tunnel comes with routing rules, which outlast its link. To ask nftables can take longer than all the rest of a plain start.
	rules, err := ns.Netlink.RuleList(netlink.FAMILY_ALL)
	if err == nil && !slices.ContainsFunc(rules, isAddedRule) {
		return false
	}
	owner, _ := tunnelOwner(path)
	return owner != ""
}

// isAddedRule is false for the rules that the kernel gives to every namespace.
func isAddedRule(rule netlink.Rule) bool {
	const mainTablesPriority = 32766
	return rule.Priority > 0 && rule.Priority < mainTablesPriority
}

// peekState returns a container's bundle and process. It reads them from runc's or crun's own file where it can,
// since to start the runtime once more would slow down each exec, and the start of a pod's member.
func (w *wrapper) peekState(id string) (containerState, error) {
	var runc struct {
		Pid    int `json:"init_process_pid"`
		Config struct{ Labels []string }
	}
	_ = readJSON(w.stateFile("runc", id, "state.json"), &runc) // It is another runtime's.
	// runc puts the bundle last, after the annotations.
	for _, label := range slices.Backward(runc.Config.Labels) {
		if dir, found := strings.CutPrefix(label, "bundle="); found {
			return containerState{ID: id, Bundle: dir, Pid: runc.Pid}, nil
		}
	}
	var crun containerState
	if readJSON(w.stateFile("crun", id, "status"), &crun) == nil && crun.Bundle != "" {
		return crun, nil
	}
	return w.stateOf(id)
}

func (c commandLine) stateFile(runtime, id, name string) string {
	root := Option(c.global, "root")
	if root == "" {
		root = filepath.Join(runtimeDir(), runtime)
	}
	return filepath.Join(root, filepath.Base(id), name)
}

// checkFormer refuses a runtime that may have a network stack of its own, as gVisor and Kata have, since that sends below the kill switch.
// A wrapper, such as NVIDIA's, prints the version of the runtime that it wraps.
func (w *wrapper) checkFormer() error {
	version, _ := exec.Command(w.runtime[0], append(slices.Clone(w.runtime[1:]), "--version")...).Output()
	if regexp.MustCompile(`(?m)^(runc|crun|youki) version`).Match(version) {
		return nil
	}
	return fmt.Errorf("the engine's former default runtime %q is not runc, crun or youki, and may send around a tunnel: "+
		"add --runtime keybridge", w.runtime[0])
}

// findFormer returns the former runtime's command with the program's whole path.
func findFormer(former []string) ([]string, error) {
	path := syspath.Find(former[0])
	if path == "" {
		return nil, fmt.Errorf("the engine's former default runtime %q is not installed: install it again", former[0])
	}
	return append([]string{path}, former[1:]...), nil
}
