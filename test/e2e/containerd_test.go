//go:build e2e

package e2e

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const busyboxImage = "example.test/busybox:latest"

// busyboxRoot makes a root file system, and returns its path.
func busyboxRoot(l *lab.Lab) string {
	root := l.Path("servers", "rootfs")
	run(l, l.Node, "sh", "-ec", `rm -rf "$0"; mkdir -p "$0/bin" "$0/var/www"; cp "$1" "$0/bin/"; chroot "$0" /bin/busybox --install -s /bin`, root, command(l, "busybox").Path)
	return root
}

// packImage writes root as an image in the format of docker save.
func packImage(l *lab.Lab, root, name string, config JSON) string {
	dir := filepath.Dir(l.WriteFile("servers/image/manifest.json",
		"["+lab.Encode(JSON{"Config": "config.json", "RepoTags": []string{name}, "Layers": []string{"layer.tar"}})+"]"))
	run(l, l.Node, "tar", "-C", root, "-cf", dir+"/layer.tar", ".")
	layer, err := os.ReadFile(dir + "/layer.tar")
	require.NoError(l, err)
	l.WriteFile("servers/image/config.json", lab.Encode(JSON{
		"architecture": "amd64", "os": "linux", "config": config,
		"rootfs": JSON{"type": "layers", "diff_ids": []string{fmt.Sprintf("sha256:%x", sha256.Sum256(layer))}},
	}))
	run(l, l.Node, "tar", "-C", dir, "-cf", dir+".tar", "manifest.json", "config.json", "layer.tar")
	return dir + ".tar"
}

// containerd is driven through CRI, as a kubelet drives it.
type containerd struct {
	cri.RuntimeServiceClient
	t      *testing.T
	lab    *lab.Lab
	socket string
}

// startContainerd runs containerd on the node, with the conflists of net.d and the plugins of cni.
func startContainerd(t *testing.T, l *lab.Lab) *containerd {
	t.Helper()
	c := &containerd{t: t, lab: l, socket: l.Path("servers", "containerd.sock")}
	config := l.WriteFile("servers/containerd.toml", fmt.Sprintf(`version = 2
root = "%[1]s/root"
state = "%[1]s/state"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[grpc]
address = %[2]q
[[plugins."io.containerd.transfer.v1.local".unpack_config]]
platform = "linux/amd64"
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %[3]q
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = %[4]q
conf_dir = %[5]q
`, l.Path("servers", "containerd"), c.socket, busyboxImage, l.Path("cni"), l.Path("net.d")))
	run(t, l.Node, "sh", "-ec", `mkdir -p "$0" "$2"; ln -s "$1"/* "$0"`, l.Path("cni"), lab.Tools, l.Path("net.d"))
	startServer(t, l, "containerd", "--config", config)

	conn, err := grpc.NewClient("unix://"+c.socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	c.RuntimeServiceClient = cri.NewRuntimeServiceClient(conn)
	l.Eventually("containerd listens", func() bool { _, err := os.Stat(c.socket); return err == nil })
	c.load(packImage(l, busyboxRoot(l), busyboxImage, JSON{"Cmd": []string{"/bin/sleep", "3600"}, "Env": []string{"PATH=/bin"}}))
	l.Eventually("CRI knows the image", func() bool {
		status, err := cri.NewImageServiceClient(conn).ImageStatus(t.Context(), &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: busyboxImage}})
		return err == nil && status.Image != nil
	})
	return c
}

func (c *containerd) load(archive string) {
	run(c.t, c.lab.Node, "ctr", "-a", c.socket, "-n", "k8s.io", "images", "import", "--snapshotter", "native", archive)
}

// A sandbox is a pod as the runtime knows it.
type sandbox struct {
	*containerd
	id     string
	config *cri.PodSandboxConfig
	// containers maps names to ids.
	containers map[string]string
}

func (c *containerd) runSandbox(meta *cri.PodSandboxMetadata, annotations map[string]string, hostNetwork bool) (*sandbox, error) {
	s := &sandbox{containerd: c, config: &cri.PodSandboxConfig{
		Metadata: meta, Annotations: annotations, Hostname: meta.Name, LogDirectory: c.lab.Path("pod-logs", meta.Uid),
		Linux: &cri.LinuxPodSandboxConfig{CgroupParent: "/pods"},
	}, containers: map[string]string{}}
	if hostNetwork {
		s.config.Hostname = ""
		s.config.Linux.SecurityContext = &cri.LinuxSandboxSecurityContext{NamespaceOptions: &cri.NamespaceOption{Network: cri.NamespaceMode_NODE}}
	}
	reply, err := c.RunPodSandbox(c.t.Context(), &cri.RunPodSandboxRequest{Config: s.config})
	s.id = reply.GetPodSandboxId()
	return s, err
}

func containerConfig(name, image string, argv ...string) *cri.ContainerConfig {
	return &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: name}, Image: &cri.ImageSpec{Image: image}, Command: argv, LogPath: name,
		Linux: &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{
			NamespaceOptions: &cri.NamespaceOption{Pid: cri.NamespaceMode_CONTAINER},
		}},
	}
}

func (s *sandbox) start(config *cri.ContainerConfig) {
	require.NoError(s.t, os.MkdirAll(s.config.LogDirectory, 0o755))
	made, err := s.CreateContainer(s.t.Context(), &cri.CreateContainerRequest{PodSandboxId: s.id, SandboxConfig: s.config, Config: config})
	require.NoError(s.t, err)
	s.containers[config.Metadata.Name] = made.ContainerId
	_, err = s.StartContainer(s.t.Context(), &cri.StartContainerRequest{ContainerId: made.ContainerId})
	require.NoError(s.t, err)
}

// wait returns a container's exit code.
func (s *sandbox) wait(name string) (code int32) {
	s.lab.Eventually(name+" has ended", func() bool {
		status, err := s.ContainerStatus(s.t.Context(), &cri.ContainerStatusRequest{ContainerId: s.containers[name]})
		code = status.GetStatus().GetExitCode()
		return err == nil && status.Status.State == cri.ContainerState_CONTAINER_EXITED
	})
	return code
}

// run starts a container, waits for its end, and returns its output and exit code.
func (s *sandbox) run(config *cri.ContainerConfig) (output string, code int32) {
	s.start(config)
	code = s.wait(config.Metadata.Name)
	log, err := os.ReadFile(filepath.Join(s.config.LogDirectory, config.LogPath))
	require.NoError(s.t, err)
	return string(log), code
}

func (s *sandbox) exec(container string, argv ...string) string {
	reply, err := s.ExecSync(s.t.Context(), &cri.ExecSyncRequest{ContainerId: s.containers[container], Cmd: argv})
	require.NoError(s.t, err)
	return string(reply.Stdout) + string(reply.Stderr)
}

// terminate sends SIGTERM, and expects a clean end.
func (s *sandbox) terminate(container string) {
	_, err := s.StopContainer(s.t.Context(), &cri.StopContainerRequest{ContainerId: s.containers[container], Timeout: 30})
	require.NoError(s.t, err)
	require.Zero(s.t, s.wait(container))
}

// status includes the network that containerd has loaded.
func (c *containerd) status() string {
	reply, err := c.Status(c.t.Context(), &cri.StatusRequest{Verbose: true})
	require.NoError(c.t, err)
	return reply.Info["cniconfig"]
}

// host is the pod's network namespace.
func (s *sandbox) host() *lab.Host {
	status, err := s.PodSandboxStatus(s.t.Context(), &cri.PodSandboxStatusRequest{PodSandboxId: s.id, Verbose: true})
	require.NoError(s.t, err)
	var info struct{ Pid int }
	require.NoError(s.t, json.Unmarshal([]byte(status.Info["info"]), &info))
	return lab.HostAt(s.t, fmt.Sprintf("/proc/%d/ns/net", info.Pid))
}

func (s *sandbox) remove() {
	_, err := s.StopPodSandbox(s.t.Context(), &cri.StopPodSandboxRequest{PodSandboxId: s.id})
	require.NoError(s.t, err)
	_, err = s.RemovePodSandbox(s.t.Context(), &cri.RemovePodSandboxRequest{PodSandboxId: s.id})
	require.NoError(s.t, err)
}

// snoop is what a curious workload would run. Its output is searched for keys with all else.
const snoop = `nc ` + lab.Inside4 + ` 7 </dev/null
ip link del wg0 2>&1; ip rule del pref 104 2>&1
grep CapEff /proc/self/status
cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /sys/class/net/wg0/* 2>/dev/null | tr '\0' '\n'
find / -xdev -type f ! -name busybox -exec cat {} +
nc ` + lab.Inside4 + ` 7 </dev/null`

func requireConfined(t *testing.T, l *lab.Lab, client *lab.Client, output string) {
	t.Helper()
	const netAdmin = 1 << 12
	var capabilities uint64
	_, after, _ := strings.Cut(output, "CapEff:")
	_, err := fmt.Sscanf(after, "%x", &capabilities)
	require.NoError(t, err, output)
	assert.Zero(t, capabilities&netAdmin)
	assert.Equal(t, 2, strings.Count(output, "Operation not permitted"), output)
	assert.Equal(t, 2, strings.Count(output, client.Addr4+" "+lab.Inside4), output)
	assert.NotContains(t, output, "keybridge-worker", "the workload can see the worker")
	fmt.Fprint(l, output)
	assert.Empty(t, l.KeyLeaks())
	assert.Zero(t, l.InClear())
}

func TestContainerd(t *testing.T) {
	l := lab.New(t)
	client := l.Secret("vpn")
	l.WriteFile("net.d/lab.conflist", lab.Encode(JSON{"cniVersion": "1.0.0", "name": "lab", "plugins": []JSON{l.Plugin(JSON{
		"orchestrator": JSON{"type": "none"}, "capabilities": JSON{"io.kubernetes.cri.pod-annotations": true}, "logFile": l.Path("log"),
	})}}))
	c := startContainerd(t, l)
	require.NoError(t, os.Symlink(filepath.Join(lab.Bin, "keybridge"), l.Path("cni", "keybridge")))

	_, err := c.runSandbox(&cri.PodSandboxMetadata{Name: "typo", Namespace: "demo", Uid: "1"}, map[string]string{"keybridge/secert": "vpn"}, false)
	require.ErrorContains(t, err, "did you mean keybridge/secret?")

	pod, err := c.runSandbox(&cri.PodSandboxMetadata{Name: "web", Namespace: "demo", Uid: "2"}, map[string]string{"keybridge/secret": "vpn"}, false)
	require.NoError(t, err)
	assert.Equal(t, client.Addr6, pod.host().SeenAs(lab.Inside6))
	output, _ := pod.run(containerConfig("snoop", busyboxImage, "sh", "-c", snoop))
	requireConfined(t, l, client, output)
	pod.remove()
	l.RequireClean()
}
