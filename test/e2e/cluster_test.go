//go:build e2e

package e2e

import (
	"bufio"
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// A realCluster has a kubelet, which changes the settings of a whole kernel and so runs in a virtual machine.
//
//	 virtual machines             the lab's node                    the lab's internet
//	┌──────────────────────┐     ┌─────────────────────────────┐
//	│ node-1  192.168.50.2 │     │ control plane               │
//	│ kube-proxy, the pods ├──┬──┤ lan 192.168.50.1     uplink ├───── gateways and servers
//	├──────────────────────┤  │  │ the upstream resolver       │
//	│ node-2  192.168.50.3 ├──┘  └─────────────────────────────┘
//	│ for a while, as the  │
//	│ gateway's other node │
//	└──────────────────────┘
type realCluster struct {
	t       *testing.T
	lab     *lab.Lab
	kubectl cli
	// dir has the machines' disks, and the folder that they see as /share.
	dir string
	// machine is node-1's, and second is node-2's.
	machine, second *exec.Cmd
	upstream        *lab.NameServer
	// web is the account of the example's Deployment.
	web *lab.Client
	// provider is that of the gateway's profile torrents, and viaPods have that profile.
	provider *lab.Client
	viaPods  []string
}

const (
	controlPlane, machine = "192.168.50.1", "192.168.50.2"
	// patience is for anything that an emulated machine has to do.
	patience = 6 * time.Minute
)

var nodeFiles = filepath.Join(lab.Root, "test", "e2e", "node")

// newRealCluster starts the control plane. The nodes get the images that have been added before [realCluster.follow].
func newRealCluster(t *testing.T, l *lab.Lab) *realCluster {
	t.Helper()
	c := &realCluster{t: t, lab: l, dir: t.TempDir()}
	run(t, l.Node, "sh", "-ec", `ip link add lan address 52:54:00:00:01:00 up type bridge; ip address add "$0/24" dev lan
		for n in 1 2; do ip tuntap add tap$n mode tap; ip link set tap$n master lan up; done; ip route add 10.96.0.0/16 via "$1"
		echo 1 >/proc/sys/net/ipv4/ip_forward; iptables -t nat -A POSTROUTING -o uplink -j MASQUERADE`, controlPlane, machine)
	c.upstream = l.Node.NameServer(controlPlane, 53)
	var kubeconfig string
	c.kubectl, kubeconfig, _ = startAPIServer(t, l, controlPlane, "--kubelet-preferred-address-types=InternalIP")
	common := []string{"--kubeconfig", kubeconfig, "--leader-elect=false", "--secure-port=0"}
	startServer(t, l, "kube-scheduler", common...)
	startServer(t, l, "kube-controller-manager", append(common, "--node-monitor-grace-period=20m",
		"--root-ca-file", l.Path("servers", "api", "apiserver.crt"), "--service-account-private-key-file", l.Path("servers", "signer.key"))...)

	run(t, l.Node, "sh", "-ec", `cd "$0"; mkdir images share; cp "$1/init.sh" "$1/kubelet.yaml" share; cp "$2" share/kubeconfig`,
		c.dir, nodeFiles, kubeconfig)
	c.addImage("docker.io/library/busybox:latest", busyboxRoot(l), "/bin/sh", "-c", "trap exit TERM; sleep 9999d & wait")
	c.addPrograms("localhost/coredns:test", command(t, "coredns").Path)
	c.addPrograms("localhost/keybridge:dev", lab.Bin+"/*")
	c.addKeepalived()
	return c
}

// addPrograms makes an image of the static programs that a pattern matches.
func (c *realCluster) addPrograms(name, pattern string) {
	root := c.t.TempDir()
	run(c.t, c.lab.Node, "sh", "-ec", `chmod 755 "$0"; cp $1 "$0"`, root, pattern)
	c.addImage(name, root, "/coredns")
}

func (c *realCluster) addImage(name, root string, entrypoint ...string) {
	archive := packImage(c.lab, root, name, JSON{"Env": []string{"PATH=/bin"}, "Entrypoint": entrypoint})
	run(c.t, c.lab.Node, "mv", archive, filepath.Join(c.dir, "images", filepath.Base(name)+".tar"))
}

// makeDisks gives both nodes the same disk, with the images on it.
func (c *realCluster) makeDisks() {
	run(c.t, c.lab.Node, "sh", "-ec", `cd "$0"; "$1/build.sh" "$2/.build/e2e" "$3"; mv disk disk-1; cp --sparse=always disk-1 disk-2`,
		c.dir, nodeFiles, lab.Root, lab.Tools)
}

// boot starts the machine of node-1 or node-2.
func (c *realCluster) boot(node string) *exec.Cmd {
	kernel := filepath.Join(lab.Root, ".build", "e2e", "kernel")
	images, _ := filepath.Glob(kernel + "/boot/vmlinuz-*")
	require.Len(c.t, images, 1, "run scripts/install-e2e.sh")
	args := []string{
		"-kernel", images[0], "-initrd", c.dir + "/initramfs", "-append", "loglevel=1 apparmor=0 NODE=" + node,
		"-drive", "file=" + c.dir + "/disk-" + node + ",format=raw,if=virtio,cache=unsafe",
		"-netdev", "tap,id=link,script=no,downscript=no,ifname=tap" + node,
		"-device", "virtio-net-pci,netdev=link,romfile=,mac=52:54:00:00:00:0" + node,
	}
	for tag, path := range map[string]string{"usr": "/usr", "kernel": kernel, "share": c.dir + "/share"} {
		args = append(args, "-virtfs", "local,security_model=none,readonly=on,multidevs=remap,mount_tag="+tag+",path="+path)
	}
	return startServer(c.t, c.lab, emulator, args...)
}

func powerOff(machine *exec.Cmd) {
	_ = machine.Process.Kill()
	_ = machine.Wait()
}

// onNode runs a shell's line on node-1, and returns what it has printed.
func (c *realCluster) onNode(line string) string {
	var conn net.Conn
	if c.lab.Node.Do(func() (err error) { conn, err = net.DialTimeout("tcp", machine+":2323", 5*time.Second); return err }) != nil {
		return "the machine does not answer"
	}
	defer conn.Close()
	const end = "end of output"
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	fmt.Fprintf(conn, "(%s) </dev/null 2>&1; echo %s; exit\n", line, end)
	var output strings.Builder
	for lines := bufio.NewScanner(conn); lines.Scan() && !strings.HasSuffix(lines.Text(), end); {
		output.WriteString(lines.Text() + "\n")
	}
	return output.String()
}

// until repeats something until what it returns matches a pattern.
func (c *realCluster) until(pattern string, get func() string) string {
	c.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Second) {
		text := get()
		if regexp.MustCompile(pattern).MatchString(text) {
			return text
		}
		require.True(c.t, time.Now().Before(deadline), "waited in vain for %q in: %s", pattern, text)
	}
}

// await is [realCluster.until] for kubectl, whether that succeeds or not.
func (c *realCluster) await(pattern string, args ...string) string {
	c.t.Helper()
	return c.until(pattern, func() string { output, _ := c.kubectl.try(args...); return output })
}

func (c *realCluster) rolledOut(namespace, workload string) {
	c.t.Helper()
	c.kubectl.do("rollout", "status", "-n", namespace, workload, "--timeout="+patience.String())
}

// diagnose is for a test that has failed.
func (c *realCluster) diagnose() {
	for _, args := range []string{"get pods -A -o wide", "get events -A --field-selector type=Warning", "logs -n " + system + " daemonset/keybridge --all-containers --tail 20",
		"logs -n " + system + " -l app.kubernetes.io/name=keybridge-gateway --all-containers --prefix --tail 15 --ignore-errors"} {
		output, _ := c.kubectl.try(strings.Fields(args)...)
		c.t.Log(output[max(0, len(output)-5000):])
	}
	c.t.Log(c.onNode("tail -n 5 /var/log/*.log"))
}
