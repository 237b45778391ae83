//go:build e2e

package e2e

import (
	"os"
	"os/exec"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func (c *cluster) addNode(name, runtime string) {
	c.kubectl.do("create", "-f", c.lab.WriteFile("servers/node.json", lab.Encode(JSON{
		"apiVersion": "v1", "kind": "Node", "metadata": JSON{"name": name}, "status": JSON{"nodeInfo": JSON{"containerRuntimeVersion": runtime + "://1"}},
	})))
}

// startOnAnOldKernel runs a program for which SO_NETNS_COOKIE is unknown, as it is before Linux 5.14.
func startOnAnOldKernel(h *lab.Host, cmd *exec.Cmd) error {
	const load, skipUnless, verdict = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_RET
	filter := []unix.SockFilter{
		{Code: load, K: 0}, {Code: skipUnless, K: unix.SYS_GETSOCKOPT, Jf: 3},
		{Code: load, K: 32}, {Code: skipUnless, K: unix.SO_NETNS_COOKIE, Jf: 1},
		{Code: verdict, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOPROTOOPT)}, {Code: verdict, K: unix.SECCOMP_RET_ALLOW},
	}
	return h.Do(func() error {
		runtime.LockOSThread() // A second time, so that the thread ends with its filter.
		program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
			return errno
		}
		return cmd.Start()
	})
}

// unfitNodes runs the installer by hand, with its files where a node with a read-only /etc has them.
func (d *deployed) unfitNodes(t *testing.T) {
	l := d.lab
	defer os.RemoveAll("/var/lib/keybridge")
	d.addNode("with-docker", "docker")
	d.addNode("fit", "containerd")
	l.WriteFile("servers/account/token", "operator")
	run(t, l.Node, "cp", l.Path("servers", "api", "apiserver.crt"), l.Path("servers", "account", "ca.crt"))
	l.WriteFile("unfit.d/10-main.conflist", lab.Encode(JSON{"cniVersion": "1.0.0", "name": "main", "plugins": []JSON{l.Bridge()}}))

	for _, tt := range []struct{ name, node, binDir, says string }{
		{"the control", "fit", l.Path("cni"), chainedCNI},
		{"old kernel", "fit", l.Path("cni"), "Linux 5.14 or later"},
		{"cri-dockerd", "with-docker", l.Path("cni"), "cri-dockerd does not say"},
		{"another folder", "fit", l.Path("servers", "elsewhere"), "not the runtime's folder"},
	} {
		log, err := os.Create(l.Path("servers", "install.log"))
		require.NoError(t, err)
		cmd := l.CtlCommand("install", "--node-name", tt.node, "--server", "https://"+lab.Node4+":6443", "--service-account-dir", l.Path("servers", "account"),
			"--bin-dir", tt.binDir, "--conf-dir", l.Path("unfit.d"), "--config-dir", "/var/lib/keybridge")
		if cmd.Stderr = log; tt.name == "old kernel" {
			require.NoError(t, startOnAnOldKernel(l.Node, cmd))
		} else {
			l.Node.Must(cmd.Start)
		}
		l.Eventually("the installer says "+tt.says, d.fileHas(log.Name(), tt.says))
		_, _, _ = cmd.Process.Signal(unix.SIGTERM), cmd.Wait(), log.Close()
		assert.Equal(t, tt.says == chainedCNI, d.fileHas(l.Path("unfit.d", chainedCNI), "keybridge")(), tt.name)
	}

	// Where cri-dockerd meets the plugin all the same, it sends neither a UID nor annotations.
	d.kubectl.do("create", "serviceaccount", "default")
	network := l.Chain(l.Bridge(), JSON{"type": "keybridge"})
	call := func(pod string) *lab.Workload {
		return l.Workload("IgnoreUnknown=1", "K8S_POD_NAMESPACE=default", "K8S_POD_NAME="+pod)
	}
	run(t, l.Node, "sed", "-i", `s/"fit"/"`+nodeName+`"/`, "/var/lib/keybridge/pinned.json")
	plain, asking := call(d.create(newPod("default", "plain")).Name), call(d.create(newPod("default", "asking", "keybridge/secret", "vpn")).Name)
	network.MustAdd(plain)
	_, err := network.Add(asking)
	lab.RequireCode(t, err, 100, "no K8S_POD_UID")
	require.NoError(t, lab.Each([]*lab.Workload{plain, asking}, network.Del))
}
