package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/stretchr/testify/require"
)

// JSON is a JSON object in a test's configuration.
type JSON = map[string]any

// Network is a conflist, run through libcni on the node.
type Network struct {
	*libcni.NetworkConfigList
	lab *Lab
	cni *libcni.CNIConfig
}

// Bridge is a dual-stack bridge with host-local, changed by overrides.
func (l *Lab) Bridge(overrides ...JSON) JSON {
	return merge(JSON{
		"type": "bridge", "bridge": "kb0", "isDefaultGateway": true,
		"ipam": JSON{
			"type": "host-local", "dataDir": l.Path("leases"),
			"ranges": [][]JSON{{{"subnet": "10.88.0.0/16"}}, {{"subnet": "fd88::/64"}}},
		},
	}, overrides)
}

// Plugin is keybridge's usual entry in the tests, changed by overrides. A nil value removes a key.
func (l *Lab) Plugin(overrides ...JSON) JSON {
	return merge(JSON{
		"type": "keybridge", "delegate": l.Bridge(), "masquerade": true,
		"store": JSON{"dir": l.Path("secrets")}, "stateDir": l.Path("state"), "logLevel": "debug",
		"tunnel": JSON{"engine": Engine}, "timeout": Timeout.String(),
	}, overrides)
}

func merge(base JSON, overrides []JSON) JSON {
	for _, override := range overrides {
		maps.Copy(base, override)
	}
	maps.DeleteFunc(base, func(_ string, value any) bool { return value == nil })
	return base
}

// Encode returns the JSON of objects laid over each other.
func Encode(objects ...JSON) string {
	data, _ := json.Marshal(merge(JSON{}, objects))
	return string(data)
}

// Network returns the network "lab" with [Lab.Plugin] alone.
func (l *Lab) Network(overrides ...JSON) *Network { return l.Chain(l.Plugin(overrides...)) }

// Chain returns the network "lab" with these plugins.
func (l *Lab) Chain(plugins ...JSON) *Network {
	return l.Conflist(Encode(JSON{"cniVersion": "1.1.0", "name": "lab", "plugins": plugins}))
}

// Conflist returns the network that text describes.
func (l *Lab) Conflist(text string) *Network {
	l.Helper()
	list, err := libcni.NetworkConfFromBytes([]byte(text))
	require.NoError(l, err)
	runner := &invoke.DefaultExec{RawExec: &invoke.RawExec{Stderr: l}}
	return &Network{list, l, libcni.NewCNIConfigWithCacheDir(filepath.SplitList(l.CNIPath()), l.Path("cache"), runner)}
}

// Shipped returns a file of the checkout with nothing changed but its paths.
func (l *Lab) Shipped(name string) string {
	data, err := os.ReadFile(filepath.Join(Root, name))
	require.NoError(l, err)
	return strings.NewReplacer(
		"/etc/keybridge", l.Dir, "/run/keybridge", l.Path("state"), "/run/cni/networks", l.Path("leases"),
	).Replace(string(data))
}

// CNIPath holds the lab's own folder for scripts, then keybridge, then the reference plugins.
func (l *Lab) CNIPath() string { return l.Path("plugins") + ":" + l.Bin + ":" + Tools }

// Script installs a shell script as a plugin, or in the place of one.
func (l *Lab) Script(name, body string) string {
	path := l.WriteFile(filepath.Join("plugins", name), "#!/bin/sh\n"+body+"\n")
	require.NoError(l, os.Chmod(path, 0o700))
	// A fork elsewhere in this process may hold the file open for writing a moment longer.
	syscall.ForkLock.Lock()
	defer syscall.ForkLock.Unlock()
	return path
}

// Workload is a namespace with what a runtime would say about it.
type Workload struct {
	*Host
	libcni.RuntimeConf
}

// Workload makes a namespace. Each of args is a KEY=VALUE for CNI_ARGS.
func (l *Lab) Workload(args ...string) *Workload {
	l.mu.Lock()
	l.workloads++
	id := fmt.Sprint("workload-", l.workloads)
	l.mu.Unlock()
	w := &Workload{NewHost(l, l.Path(id)), libcni.RuntimeConf{ContainerID: id, NetNS: l.Path(id), IfName: "eth0"}}
	w.SetArgs(args...)
	return w
}

// Each runs f for every workload at once.
func Each(workloads []*Workload, f func(*Workload) error) error {
	problems := make([]error, len(workloads))
	var all sync.WaitGroup
	for i, w := range workloads {
		all.Go(func() { problems[i] = f(w) })
	}
	all.Wait()
	return errors.Join(problems...)
}

// SetArgs replaces the workload's CNI_ARGS.
func (w *Workload) SetArgs(args ...string) {
	w.Args = nil
	for _, arg := range args {
		key, value, _ := strings.Cut(arg, "=")
		w.Args = append(w.Args, [2]string{key, value})
	}
}

func (n *Network) run(verb func(context.Context) error) error {
	err := n.lab.Node.Do(func() error { return verb(context.Background()) })
	if err != nil {
		fmt.Fprintln(n.lab, err)
	}
	return err
}

// Add runs ADD.
func (n *Network) Add(w *Workload) (result *current.Result, err error) {
	err = n.run(func(ctx context.Context) error {
		raw, err := n.cni.AddNetworkList(ctx, n.NetworkConfigList, &w.RuntimeConf)
		if err == nil {
			result, err = current.NewResultFromResult(raw)
		}
		return err
	})
	return result, err
}

// MustAdd runs an ADD that has to succeed.
func (n *Network) MustAdd(w *Workload) *current.Result {
	n.lab.Helper()
	result, err := n.Add(w)
	require.NoError(n.lab, err)
	return result
}

// Attach makes a workload and adds it.
func (n *Network) Attach(args ...string) *Workload {
	n.lab.Helper()
	w := n.lab.Workload(args...)
	n.MustAdd(w)
	return w
}

// Del runs DEL.
func (n *Network) Del(w *Workload) error {
	return n.run(func(ctx context.Context) error { return n.cni.DelNetworkList(ctx, n.NetworkConfigList, &w.RuntimeConf) })
}

// Check runs CHECK.
func (n *Network) Check(w *Workload) error {
	return n.run(func(ctx context.Context) error {
		return n.cni.CheckNetworkList(ctx, n.NetworkConfigList, &w.RuntimeConf)
	})
}

// Status runs STATUS.
func (n *Network) Status() error {
	return n.run(func(ctx context.Context) error { return n.cni.GetStatusNetworkList(ctx, n.NetworkConfigList) })
}

// Command returns a call of keybridge's entry without libcni, which would add DELs of its own
// to a GC, and cannot be killed half-way. w may be nil.
func (n *Network) Command(verb string, w *Workload, extra ...JSON) *exec.Cmd {
	var config JSON
	for _, plugin := range n.Plugins {
		if plugin.Network.Type == "keybridge" {
			require.NoError(n.lab, json.Unmarshal(plugin.Bytes, &config))
		}
	}
	args := invoke.Args{Command: verb, Path: n.lab.CNIPath()}
	if w != nil {
		args.ContainerID, args.NetNS, args.IfName, args.PluginArgs = w.ContainerID, w.NetNS, w.IfName, w.Args
	}
	cmd := exec.Command(filepath.Join(n.lab.Bin, "keybridge"))
	cmd.Env = args.AsEnv()
	cmd.Stdin = strings.NewReader(Encode(append([]JSON{config, {"name": n.Name, "cniVersion": n.CNIVersion}}, extra...)...))
	return cmd
}

// Call runs a plugin on the node, and returns its reply or its error.
func (l *Lab) Call(cmd *exec.Cmd) (stdout []byte, err error) {
	cmd.Stderr = l
	err = l.Node.Do(func() (err error) { stdout, err = cmd.Output(); return err })
	_, _ = l.Write(stdout)
	if reply := new(types.Error); err != nil && json.Unmarshal(stdout, reply) == nil {
		return nil, reply
	}
	return stdout, err
}

// CtlCommand returns a call of keybridgectl on the lab's state folder.
func (l *Lab) CtlCommand(args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(l.Bin, "keybridgectl"), append([]string{"--state-dir", l.Path("state")}, args...)...)
	cmd.Env = []string{"CNI_PATH=" + l.CNIPath(), "PATH=" + os.Getenv("PATH")}
	return cmd
}

// AnyCode has [Lab.Ctl] take every exit code.
const AnyCode = -1

// Ctl runs keybridgectl on the node, checks its exit code, and returns its output.
func (l *Lab) Ctl(code int, args ...string) string {
	l.Helper()
	cmd := l.CtlCommand(args...)
	cmd.Stderr = l
	var output []byte
	_ = l.Node.Do(func() (err error) { output, err = cmd.Output(); return err })
	_, _ = l.Write(output)
	if code != AnyCode {
		require.Equal(l, code, cmd.ProcessState.ExitCode(), "keybridgectl %v:\n%s", args, output)
	}
	return string(output)
}

// GC runs GC with these workloads as the valid ones.
func (n *Network) GC(valid ...*Workload) error {
	list := []types.GCAttachment{}
	for _, w := range valid {
		list = append(list, types.GCAttachment{ContainerID: w.ContainerID, IfName: w.IfName})
	}
	_, err := n.lab.Call(n.Command("GC", nil, JSON{"cni.dev/valid-attachments": list}))
	return err
}

// RequireCode checks that err is a CNI error with that code, whose message has each of words.
func RequireCode(t T, err error, code uint, words ...string) {
	t.Helper()
	reply, ok := errors.AsType[*types.Error](err)
	require.True(t, ok, "not a CNI error: %v", err)
	require.Equal(t, code, reply.Code, reply.Msg)
	for _, word := range words {
		require.Contains(t, reply.Msg, word)
	}
}
