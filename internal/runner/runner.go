// Package runner is a runtime for those who have none. It makes a namespace, and calls the plugin on it through libcni.
//
//	<stateDir>/.runs/            locked briefly to add or remove a namespace, to find abandoned ones, or to restore the node's rules
//	<stateDir>/.runs/<name>/     locked while a command works on the namespace, or a program runs in it
//	    plan.json                all that it takes to remove the namespace; written before anything is made
//	    piped.conf               a secret that has come through a pipe
//	    port                     the port with which the command of --on-port has last succeeded
package runner

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/google/renameio/v2"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/rootless"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

const (
	planFile       = "plan.json"
	builtInNetwork = "keybridge-run"
)

// Options is what a namespace is to get.
type Options struct {
	// Secret is a name in the store, a path, or - for the standard input.
	Secret string
	// Args holds the other settings.
	Args    cniargs.Args
	Publish []Port
	// Network is a conflist's name or path. It is empty for the built-in one, which lists Gateways.
	Network  string
	Gateways []string
	// OnPort may be nil.
	OnPort *OnPort

	// source is where Secret has been found.
	source source
}

func (o Options) wait() time.Duration {
	text, _ := o.Args.Get("KEYBRIDGE_WAIT")
	wait, _ := time.ParseDuration(text) // The plugin reports one that is wrong.
	return wait
}

// A plan is stored, so later releases must read its fields.
type plan struct {
	Conflist json.RawMessage `json:"conflist"`
	Publish  []Port          `json:"publish,omitempty"`
	// Bridge and Subnet are the built-in network's.
	Bridge string       `json:"bridge,omitempty"`
	Subnet netip.Prefix `json:"subnet,omitzero"`
	// OwnsProcesses is set for run, and Lasting once up has finished.
	OwnsProcesses bool `json:"ownsProcesses,omitempty"`
	Lasting       bool `json:"lasting,omitempty"`
	// IsRootless is set for an ordinary user's run, whose namespace ends with its process.
	IsRootless bool `json:"isRootless,omitempty"`
	// PastaNetNS is where that namespace is mounted for pasta.
	PastaNetNS string  `json:"pastaNetNS,omitempty"`
	OnPort     *OnPort `json:"onPort,omitempty"`
}

// Namespace is one of the runner's.
type Namespace struct {
	Name string
	plan
	folder string
	// lock is nil for one that is only read.
	lock *os.File
	// dns is what the plugin has answered.
	dns types.DNS
	// pasta is nil except in the process of a run without root.
	pasta *pasta
}

// Key names the attachment of a namespace on the built-in network.
func Key(name string) state.Key {
	return state.Key{Network: builtInNetwork, ContainerID: name, IfName: "eth0"}
}

// Key names the namespace's attachment, on whichever network.
func (n *Namespace) Key() state.Key {
	key := Key(n.Name)
	if c, err := n.attachment(nil); err == nil {
		key.Network = c.List.Name
	}
	return key
}

// recordsIn returns the state folder of the namespace's network, which an operator's may set.
func (n *Namespace) recordsIn(fallback state.Dir) state.Dir {
	network, _ := conflist.Parse(n.Conflist, "", nil) // The plugin reports what is wrong.
	if network == nil || n.IsRootless {
		return fallback
	}
	return state.Dir(network.Config.StateDir)
}

// IsBuiltIn reports whether an attachment is on the built-in network.
func IsBuiltIn(key state.Key) bool { return key.Network == builtInNetwork }

// Path is where ip netns finds the namespace too. Without root it is empty, except in the namespace's own process.
func (n *Namespace) Path() string {
	switch {
	case n.pasta != nil:
		return n.pasta.netns
	case n.IsRootless:
		return ""
	}
	return filepath.Join(netnsFolder, n.Name)
}

func (n *Namespace) file(name string) string { return filepath.Join(n.folder, name) }

func (n *Namespace) save() error {
	data, _ := json.Marshal(n.plan) // It always has a JSON form.
	return renameio.WriteFile(n.file(planFile), data, 0o600, renameio.WithTempDir(n.folder))
}

// load reads a namespace's plan, and locks nothing. After an error the plan is empty.
func load(dir state.Dir, name string) (*Namespace, error) {
	n := &Namespace{Name: name, folder: filepath.Join(runsIn(dir), name)}
	data, err := os.ReadFile(n.file(planFile))
	if err == nil {
		err = json.Unmarshal(data, &n.plan)
	}
	return n, err
}

// loadAll gives an empty plan to a namespace that is being removed, or is damaged. [Collect] reports the second.
func loadAll(dir state.Dir) (all []*Namespace) {
	entries, _ := os.ReadDir(runsIn(dir)) // There may never have been a namespace.
	for _, entry := range entries {
		n, _ := load(dir, entry.Name())
		all = append(all, n)
	}
	return all
}

func lock(path string, how int) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), how); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

func runsIn(dir state.Dir) string { return filepath.Join(string(dir), ".runs") }

// create makes a namespace with its tunnel. After a failure nothing is left of it.
func create(ctx context.Context, dir state.Dir, name string, o Options, ownsProcesses bool) (*Namespace, error) {
	if !placeholder.IsName(name) || len(name) > 64 {
		return nil, errors.New("a namespace's name starts with a letter or digit, and has at most 64 of those, '.', '_' and '-'")
	}
	if rootless.Applies() && !ownsProcesses {
		return nil, errors.New("a lasting namespace takes root: put sudo before the command, or use keybridgectl run")
	}
	_, _ = Collect(ctx, dir) // What stays is for sync to report.
	n := &Namespace{Name: name, folder: filepath.Join(runsIn(dir), name)}
	n.plan = plan{Publish: o.Publish, OnPort: o.OnPort, OwnsProcesses: ownsProcesses, IsRootless: rootless.Applies()}
	if n.IsRootless {
		awaitUplink(ctx, o.wait())
	}
	args, err := n.reserve(dir, o)
	if err == nil {
		err = o.source.explain(n.attach(ctx, args))
	}
	if err != nil && n.lock != nil {
		return nil, errors.Join(err, n.remove(ctx))
	}
	return n, err
}

// reserve takes the name and a subnet, and saves the plan.
func (n *Namespace) reserve(dir state.Dir, o Options) (cniargs.Args, error) {
	if err := os.MkdirAll(runsIn(dir), 0o700); err != nil {
		return nil, err
	}
	all, err := lock(runsIn(dir), unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer all.Close()
	_, err = os.Stat(n.folder)
	if err == nil {
		return nil, fmt.Errorf("%s is up already: run keybridgectl down %[1]s first", n.Name)
	}
	if _, err := os.Lstat(n.Path()); err == nil {
		return nil, fmt.Errorf("%s exists, and is not keybridge's: choose another name", n.Path())
	}
	if err := checkPorts(dir, o.Publish); err != nil {
		return nil, err
	}
	args, err := n.planNetwork(dir, o)
	if err == nil {
		err = os.Mkdir(n.folder, 0o700)
	}
	if err == nil {
		n.lock, err = lock(n.folder, unix.LOCK_EX)
	}
	if err != nil {
		return nil, err
	}
	return args, errors.Join(n.save(), n.keepPiped(o.source))
}

func (n *Namespace) attachment(args cniargs.Args) (Attachment, error) {
	list, err := libcni.NetworkConfFromBytes(n.Conflist)
	c := Attachment{List: list, CacheDir: n.file("cache"), Args: args}
	c.ContainerID = n.Name
	c.NetNS = n.Path()
	c.IfName = Key(n.Name).IfName
	if len(n.Publish) > 0 {
		c.CapabilityArgs = map[string]any{"portMappings": n.Publish}
	}
	return c, err
}

func (n *Namespace) attach(ctx context.Context, args cniargs.Args) error {
	if err := n.makeNamespace(ctx); err != nil {
		return err
	}
	c, err := n.attachment(args)
	if err != nil {
		return err
	}
	// The admission comes first, so that wait can see an answer.
	if _, err := datapath.Apply(n.compareAdmission(ctx)); err != nil {
		return err
	}
	n.dns, err = c.Add(ctx)
	if err != nil {
		return err
	}
	if n.IsRootless {
		return withNamespace(n.Path(), n.guardPastasPorts)
	}
	return errors.Join(withNamespace(n.Path(), n.routeReplies), n.publish())
}

// remove takes away all that the plan names, and unlocks. The plan stays until all else is gone.
func (n *Namespace) remove(ctx context.Context) error {
	defer n.lock.Close()
	if n.Lasting {
		n.Lasting = false
		_ = n.save() // Then sync finishes this if it is killed. A full folder must not stop it.
	}
	if err := n.detach(context.WithoutCancel(ctx)); err != nil {
		return fmt.Errorf("%s is not wholly removed, and keybridgectl sync will try again: %w", n.Name, err)
	}
	return os.RemoveAll(n.folder)
}

func (n *Namespace) detach(ctx context.Context) error {
	if n.Conflist == nil {
		return nil
	}
	c, err := n.attachment(nil)
	if err != nil {
		return err
	}
	if err := withNamespace(n.Path(), n.isolate); err != nil && !errors.Is(err, netns.ErrGone) {
		return err
	}
	// This lock keeps [Restore] from repeating a chained plugin's ADD after its DEL.
	all, err := lock(filepath.Dir(n.folder), unix.LOCK_SH)
	if err != nil {
		return err
	}
	if err := errors.Join(c.Del(ctx), all.Close()); err != nil {
		return err
	}
	return errors.Join(n.withdraw(ctx), n.removeBridge(), n.removeNamespace())
}

// open locks a namespace that exists.
func open(dir state.Dir, name string, how int) (*Namespace, error) {
	folder, err := lock(filepath.Join(runsIn(dir), name), how)
	if err != nil {
		return nil, err
	}
	// Without a plan nothing has been made.
	n, err := load(dir, name)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, errors.Join(fmt.Errorf("%s is damaged: %w", n.file(planFile), err), folder.Close())
	}
	n.lock = folder
	return n, nil
}

// Up makes a namespace that lasts until [Down].
func Up(ctx context.Context, dir state.Dir, name string, o Options) (path string, warnings []string, err error) {
	if o.OnPort != nil {
		o.OnPort = &OnPort{o.OnPort.Command, callingUser()}
	}
	o.source, err = findSource(o.Secret)
	if err != nil {
		return "", nil, err
	}
	n, err := create(ctx, dir, name, o, false)
	if err != nil {
		return "", nil, err
	}
	err = n.publishResolver()
	if err == nil {
		n.Lasting = true
		err = n.save()
	}
	if err != nil {
		return "", nil, errors.Join(err, n.remove(ctx))
	}
	r, _ := n.recordsIn(dir).Load(n.Key()) // It only decides on a warning.
	return n.Path(), warningsOf(r, n.dns), n.lock.Close()
}

// Down removes a namespace of [Up], and reports whether there was one.
func Down(ctx context.Context, dir state.Dir, name string) (found bool, err error) {
	if !placeholder.IsName(name) {
		return false, nil
	}
	if n, _ := load(dir, name); n.OwnsProcesses {
		return false, fmt.Errorf("%s belongs to a keybridgectl run, and ends with its program", name)
	}
	n, err := open(dir, name, unix.LOCK_EX)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	return true, n.remove(ctx)
}

// Collect removes the namespaces whose command has been killed, and returns their names.
func Collect(ctx context.Context, dir state.Dir) (removed []string, err error) {
	all, missing := lock(runsIn(dir), unix.LOCK_EX)
	if missing != nil {
		return nil, nil
	}
	names, err := all.Readdirnames(0)
	var abandoned []*Namespace
	for _, name := range names {
		n, openErr := open(dir, name, unix.LOCK_EX|unix.LOCK_NB)
		switch {
		case errors.Is(openErr, unix.EWOULDBLOCK) || errors.Is(openErr, fs.ErrNotExist):
		case openErr != nil:
			err = errors.Join(err, openErr)
		case n.Lasting:
			_ = n.lock.Close()
		default:
			abandoned = append(abandoned, n)
		}
	}
	_ = all.Close()
	for _, n := range abandoned {
		removeErr := n.remove(ctx)
		if removeErr == nil {
			removed = append(removed, n.Name)
		} else {
			err = errors.Join(err, removeErr)
		}
	}
	return removed, err
}
