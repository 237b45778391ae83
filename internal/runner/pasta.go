package runner

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/rootless"
)

// This file is the network of an ordinary user's run. pasta makes the interface, and relays its packets to this machine's sockets.

const (
	pastaTimeout = 30 * time.Second
	// These are the namespace's own address and pasta's, which never leave the namespace.
	pastaAddress, pastaGateway = "169.254.58.2", "169.254.58.1"
)

// A pasta is one that runs, with the namespace that it serves.
type pasta struct {
	// netns is a path that the user's other processes can open.
	netns string
	stop  func()
}

// checkRootless says what this machine lacks for a run without root.
func checkRootless() error {
	if _, err := exec.LookPath("pasta"); err != nil {
		return errors.New("without root, run needs pasta: install the package passt, or put sudo before the command")
	}
	if err := unix.Access("/dev/net/tun", unix.R_OK|unix.W_OK); err != nil {
		return fmt.Errorf("without root, run needs /dev/net/tun: load the module tun, and give the file its usual mode 666: %w", err)
	}
	return FindPlugins(config.PluginType)
}

// checkUnprivileged refuses the ports on which only root may listen.
func checkUnprivileged(ports []Port) error {
	text, _ := os.ReadFile("/proc/sys/net/ipv4/ip_unprivileged_port_start") // Without it, pasta reports them.
	first, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	for _, port := range ports {
		if number := int(port.onNode().Port()); number < first {
			return fmt.Errorf("the port %d is below %d, and so takes root: put sudo before the command, or publish a higher one",
				number, first)
		}
	}
	return nil
}

// chainedOnPasta returns the keys that the plugin's entry has in the place of a delegate.
func (n *Namespace) chainedOnPasta() (object, error) {
	if err := checkUnprivileged(n.Publish); err != nil {
		return nil, err
	}
	// podman has its namespaces in this folder, so pasta's AppArmor profile lets it open them there. Debian 12's allows no other.
	n.PastaNetNS = n.file("netns")
	if folder, err := rootless.RuntimeDir(); err == nil {
		n.PastaNetNS = filepath.Join(folder, "netns", datapath.OwnerPrefix+n.Name)
	}
	previous := object{"cniVersion": "1.0.0", "interfaces": []object{{"name": Key(n.Name).IfName, "sandbox": n.PastaNetNS}}}
	return object{"prevResult": previous}, checkRootless()
}

// startPasta makes the namespace, and connects it.
func (n *Namespace) startPasta(ctx context.Context) error {
	path, drop, err := netns.New()
	if err != nil {
		return fmt.Errorf("cannot make a network namespace: %w", err)
	}
	n.pasta = &pasta{netns: path, stop: drop}
	if err := os.MkdirAll(filepath.Dir(n.PastaNetNS), 0o755); err != nil {
		return err
	}
	// pasta ends when this file is removed, even after this process has been killed.
	if err := withNamespace(path, func(ns *netns.NS) error { return ns.MountAt(n.PastaNetNS) }); err != nil {
		return fmt.Errorf("cannot mount the namespace: %w", err)
	}
	// pasta writes this file once it is ready. Its AppArmor profile lets it write in /tmp, whatever TMPDIR says.
	pidFile, err := os.CreateTemp("/tmp", "keybridge-pasta-*.pid")
	if err != nil {
		return fmt.Errorf("cannot start pasta: %w", err)
	}
	defer os.Remove(pidFile.Name())
	defer pidFile.Close()
	var said bytes.Buffer
	cmd := exec.Command("pasta", n.pastaArgs(pidFile.Name())...)
	cmd.Stderr = &said
	// A terminal's Ctrl-C is for the program, which may need the network to finish.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL, Setpgid: true}
	ended, err := startBound(cmd)
	if err != nil {
		return fmt.Errorf("cannot start pasta: %w", err)
	}
	n.pasta.stop = func() {
		// AppArmor can refuse the signal. pasta then ends with its file.
		if err := cmd.Process.Kill(); err == nil {
			<-ended
		}
		drop()
	}
	ctx, cancel := context.WithTimeout(ctx, pastaTimeout)
	defer cancel()
	for isEmpty(pidFile) {
		select {
		case <-ended:
			if !hasUplink4() && !hasUplink6() {
				return errNoUplink
			}
			return fmt.Errorf("pasta has failed: %s", bytes.TrimSpace(said.Bytes()))
		case <-ctx.Done():
			return fmt.Errorf("pasta has not started: %w", ctx.Err())
		case <-time.After(5 * time.Millisecond):
		}
	}
	return nil
}

func isEmpty(f *os.File) bool {
	info, err := f.Stat()
	return err != nil || info.Size() == 0
}

// pastaArgs leave the namespace no way to this machine's loopback, and none in but the published ports.
func (n *Namespace) pastaArgs(pidFile string) []string {
	args := []string{
		"--foreground", "--quiet", "--config-net", "--netns", n.PastaNetNS, "--pid", pidFile, "--ns-ifname", Key(n.Name).IfName,
		"--no-map-gw", "--no-dhcp", "--no-dhcpv6", "--no-ra", "--tcp-ns", "none", "--udp-ns", "none",
	}
	// pasta would give the namespace this machine's own address, which the program could then not call.
	if hasUplink4() {
		args = append(args, "--address", pastaAddress, "--netmask", "30", "--gateway", pastaGateway)
	}
	for _, protocol := range []string{"tcp", "udp"} {
		var published []string
		for _, port := range n.Publish {
			if port.Protocol == protocol {
				published = append(published, "--"+protocol+"-ports", port.forPasta())
			}
		}
		if published == nil {
			published = []string{"--" + protocol + "-ports", "none"}
		}
		args = append(args, published...)
	}
	return args
}

// guardPastasPorts keeps public callers from the ports that are published without an address. pasta listens on every
// address of the machine, and keeps a caller's own. The namespace cannot know by which of the machine's ports a call has come.
func (n *Namespace) guardPastasPorts(ns *netns.NS) error {
	table := firewall.Ports{Name: n.Name, PastaLink: Key(n.Name).IfName}
	for _, port := range n.Publish {
		opensIt := func(other Port) bool {
			isSame := other.Protocol == port.Protocol && other.ContainerPort == port.ContainerPort
			return isSame && !other.isPrivate() && !other.onNode().Addr().IsLoopback()
		}
		if port.isPrivate() && !slices.ContainsFunc(n.Publish, opensIt) {
			table.Ports = append(table.Ports, port.forFirewall())
		}
	}
	if table.Ports == nil {
		return nil
	}
	return ns.Do(table.Install)
}

// startBound starts a process from a thread that lasts as long as that does, since its Pdeathsig comes when the thread ends.
func startBound(cmd *exec.Cmd) (ended <-chan struct{}, err error) {
	started := make(chan error)
	done := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(done)
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // Its own message is the better error.
		}
	}()
	return done, <-started
}
