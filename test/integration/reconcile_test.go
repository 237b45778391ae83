package integration

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// The underlay addresses of a lab's first workload.
const underlay4, underlay6 = "10.88.0.2", "fd88::2"

func recordPath(l *lab.Lab, w *lab.Workload) string {
	return l.Path("state", "lab", w.ContainerID+":eth0", "record.json")
}

// takeStoreDown returns the way to bring it back.
func takeStoreDown(l *lab.Lab) (restore func()) {
	require.NoError(l, os.Rename(l.Path("secrets"), l.Path("servers")))
	return func() { require.NoError(l, os.Rename(l.Path("servers"), l.Path("secrets"))) }
}

// fillState uses up the room in a folder from mountState, and returns the way to free it.
func fillState(l *lab.Lab) (free func()) {
	require.ErrorIs(l, os.WriteFile(l.Path("state", "filler"), make([]byte, 1<<20), 0o600), unix.ENOSPC)
	return func() { require.NoError(l, os.Remove(l.Path("state", "filler"))) }
}

// syncAndCatchPending runs a sync, and returns the record that it saved before its first change.
func syncAndCatchPending(l *lab.Lab, w *lab.Workload) []byte {
	path := recordPath(l, w) + ".new"
	require.NoError(l, unix.Mkfifo(path, 0o600))
	caught := make(chan []byte)
	go func() { data, _ := os.ReadFile(path); caught <- data }()
	l.Ctl(0, "sync")
	return <-caught
}

func TestTunnelOutlastsAChangeThatWasCutShort(t *testing.T) {
	for name, reached := range map[string]bool{"before its first step": false, "after its last": true} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			old, network := l.Secret("vpn", split), l.Network()
			w := network.Attach(vpn)
			next := l.Gateway.NewClient() // A full tunnel, with another key, address and endpoint.
			endpointAt(lab.Endpoint6)(next)
			l.Store("vpn", next.File())
			pending, running := syncAndCatchPending(l, w), next
			if !reached {
				l.Store("vpn", old.File())
				l.Ctl(0, "sync", "--allow-narrower")
				running = old
			}
			require.NoError(t, os.WriteFile(recordPath(l, w), pending, 0o600))
			require.NoError(t, network.Check(w), "Nomad would replace the namespace")

			l.Store("vpn", next.File())
			restore := takeStoreDown(l)
			l.Ctl(1, "sync")
			assert.Equal(t, running.Addr4, w.SeenAs(lab.Inside4))
			for _, call := range []lab.Call{{Addr: lab.Outside4}, {Addr: lab.Outside4, Source: underlay4}, {Addr: lab.Outside6, Source: underlay6}} {
				w.Attempt(call)
			}
			assert.Zero(t, l.InClear(), "what either spec protects")
			require.NoError(t, network.Check(w))

			restore()
			l.Ctl(0, "sync")
			assert.Equal(t, next.Addr4, w.SeenAs(lab.Outside4))
			assert.Contains(t, l.Ctl(0, "sync"), "nothing")
			require.NoError(t, network.Check(w))
		})
	}
}

func TestTunnelIsNotChangedWithoutARecord(t *testing.T) {
	l := newLab(t)
	mountState(l, 0)
	client, network := l.Secret("vpn", split), l.Network()
	w := network.Attach(vpn)
	free := fillState(l)
	client.AllowedIPs = lab.FullTunnel
	endpointAt(lab.Endpoint6)(client)
	l.Store("vpn", client.File())
	assert.Contains(t, l.Ctl(1, "sync"), "no space")
	before := w.SeenAs(lab.Outside4)
	require.NoError(t, network.Check(w))

	restore := takeStoreDown(l)
	w.FlushFirewall()
	assert.Contains(t, l.Ctl(1, "sync"), "kill switch", "a repair needs no room")
	assert.Equal(t, before, w.SeenAs(lab.Outside4), "what was tunnelled must not go in clear")
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))

	restore()
	free()
	l.Ctl(0, "sync")
	require.NoError(t, network.Check(w))
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Outside4))
}

func TestTunnelIsUnchangedByARefusedAdd(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn", withDNS), l.Network()
	w := network.Attach(vpn)
	conn, _, err := w.Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	defer conn.Close()
	w.Serve(underlay4, 5000)
	record, err := os.ReadFile(recordPath(l, w))
	require.NoError(t, err)

	other := l.Gateway.NewClient()
	onlyIPv6 := strings.Replace(other.File(), other.Addr4+"/32,", "", 1)
	for says, text := range map[string]string{
		"another subnet": strings.Replace(other.File(), other.Addr4, underlay4, 1),
		"ListenPort":     strings.Replace(other.File(), "\n\n", "\nListenPort = 5000\n", 1),
		"only IPv6":      strings.Replace(onlyIPv6, "\n\n", "\nMTU = 1200\n", 1),
		"cut off":        strings.Split(other.File(), "AllowedIPs")[0] + "Endpoint = " + other.Endpoint + "\nAllowedIPs = 10.77.0.0/16",
	} {
		l.Store("vpn", text)
		_, err := network.Add(w)
		lab.RequireCode(t, err, 102, says)
		lab.RequireEcho(t, conn, 1000)
		require.NoError(t, network.Check(w))
		now, err := os.ReadFile(recordPath(l, w))
		require.NoError(t, err)
		assert.Equal(t, string(record), string(now))
	}

	// This refusal comes only once the interface has been replaced.
	l.Store("vpn", strings.Replace(other.File(), other.Addr4, "10.88.0.99", 1))
	w.SetArgs(vpn, "IP=10.88.0.99")
	_, err = network.Add(w)
	lab.RequireCode(t, err, 102, "another subnet")
	lab.RequireEcho(t, conn, 1000)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	assert.Zero(t, l.InClear())
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func TestTunnelHoldsBackASecretThatIsCutOff(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Network().Attach(vpn)
	head, _, _ := strings.Cut(client.File(), "AllowedIPs")
	endpoint := "Endpoint = " + client.Endpoint + "\n"
	for says, text := range map[string]string{
		"no prefix length":        head + "AllowedIPs = 0.0.0.0",
		"no peer has an Endpoint": head + "AllowedIPs = 203.0.113.0/25\n",
		"last line is unfinished": head + endpoint + "AllowedIPs = 203.0.113.0/25",
	} {
		l.Store("vpn", text)
		assert.Contains(t, l.Ctl(1, "sync"), says)
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Outside4), says)
	}
	assert.Zero(t, l.InClear())

	l.Store("vpn", head+endpoint+"AllowedIPs = 203.0.113.0/25, 10.0.0.0/8")
	assert.Contains(t, l.Ctl(0, "sync", "--force"), "keeps 0.0.0.0/5")
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Outside4})
	assert.Contains(t, l.Ctl(0, "sync", "--allow-narrower"), "no longer protects 0.0.0.0/5")
	assert.Equal(t, lab.Node4, w.SeenAs(lab.Outside4))
	assert.Contains(t, l.Ctl(0, "sync"), "nothing")
	l.Store("vpn", head+endpoint+"AllowedIPs = 203.0.113.0/25\n")
	assert.Contains(t, l.Ctl(0, "sync", "--allow-narrower"), "no longer protects 10.0.0.0/8")
}

// installOtherRelease installs binaries whose kill switch differs from this release's in a comment.
func installOtherRelease(l *lab.Lab) {
	require.NoError(l, os.MkdirAll(l.Path("bin"), 0o755))
	syscall.ForkLock.Lock() // A fork would hold the file open for writing.
	defer syscall.ForkLock.Unlock()
	for _, name := range []string{"keybridge", "keybridgectl"} {
		data, err := os.ReadFile(filepath.Join(lab.Bin, name))
		require.NoError(l, err)
		require.Contains(l, string(data), "replies on inbound connections")
		other := strings.Replace(string(data), "replies on inbound connections", "REPLIES ON INBOUND CONNECTIONS", 1)
		require.NoError(l, os.WriteFile(l.Path("bin", name), []byte(other), 0o755))
	}
	l.Bin = l.Path("bin")
}

func TestTunnelOutlastsAnotherBinary(t *testing.T) {
	l := newLab(t)
	installOtherRelease(l)
	l.Secret("vpn")
	network := l.Network()
	w := network.Attach(vpn)
	conn, _, err := w.Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	defer conn.Close()
	workers := l.Workers()

	output, err := exec.Command("install", "-t", l.Bin, lab.Bin+"/keybridge", lab.Bin+"/keybridgectl").CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.NoError(t, network.Check(w))
	list(l, 0)
	assert.Contains(t, l.Ctl(0, "sync"), "kill switch")
	assert.Contains(t, l.Ctl(0, "sync"), "nothing")
	require.NoError(t, network.Check(w))
	lab.RequireEcho(t, conn, 1<<16)
	assert.Equal(t, workers, l.Workers())
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func TestTunnelIsNotCutByASecretThatIsOnlyAway(t *testing.T) {
	for name, volume := range map[string]string{"the store": "secrets", "the namespace's folder": "secrets/default"} {
		t.Run("unmounted: "+name, func(t *testing.T) {
			l := newLab(t)
			require.NoError(t, os.MkdirAll(l.Path(volume), 0o700))
			require.NoError(t, unix.Mount("tmpfs", l.Path(volume), "tmpfs", 0, "mode=700"))
			client := l.Secret("vpn")
			w := l.Network().Attach(vpn)
			require.NoError(t, unix.Unmount(l.Path(volume), unix.MNT_DETACH))
			assert.NotContains(t, l.Ctl(1, "sync"), "cut the tunnel")
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
		})
	}
	t.Run("renamed for a moment", func(t *testing.T) {
		l := newLab(t)
		client := l.Secret("vpn")
		w := l.Network().Attach(vpn)
		path := l.Store("vpn", client.File())
		require.NoError(t, os.Rename(path, path+"~"))

		// The file returns as soon as sync has listed its folder.
		events, err := unix.InotifyInit1(unix.IN_CLOEXEC)
		require.NoError(t, err)
		defer unix.Close(events)
		_, err = unix.InotifyAddWatch(events, filepath.Dir(path), unix.IN_ACCESS)
		require.NoError(t, err)
		go func() {
			_, _ = unix.Read(events, make([]byte, 4096))
			time.Sleep(5 * time.Millisecond)
			_ = os.Rename(path+"~", path)
		}()
		assert.Contains(t, l.Ctl(0, "sync"), "nothing")
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	})
}

// reloadFirewall replaces the node's rules with one that keeps conntrack running, as any real firewall does.
func reloadFirewall(l *lab.Lab) {
	l.Node.Must(func() error {
		var c nftables.Conn
		c.FlushRuleset()
		for _, family := range []nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyIPv6} {
			table := c.AddTable(&nftables.Table{Family: family, Name: "filter"})
			chain := c.AddChain(&nftables.Chain{Table: table, Name: "forward", Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityFilter})
			c.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{&expr.Ct{Key: expr.CtKeySTATE, Register: 1}}})
		}
		return c.Flush()
	})
}

func TestTunnelRecoversFromAFlowWithoutMasquerade(t *testing.T) {
	t.Parallel()
	for name, endpoint := range map[string]string{"restored by sync": lab.Endpoint4, "restored by an ADD": lab.Endpoint6} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client, network := l.Secret("vpn", endpointAt(endpoint)), l.Network()
			w := network.Attach(vpn)
			reloadFirewall(l)
			defer w.Flood(lab.Inside4, client.Addr4)()
			l.Eventually("a handshake has left", func() bool { return list(l, 1)[0].Tunnel.SentBytes > 0 })
			if endpoint == lab.Endpoint6 {
				network.Attach()
			}
			assert.Contains(t, l.Ctl(0, "sync"), "flows without masquerade")
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
			assert.NotContains(t, l.Ctl(0, "sync"), "masquerade")
		})
	}
}

func TestTunnelIsRotatedByARepeatedAdd(t *testing.T) {
	l := newLab(t)
	client, network := l.Secret("vpn"), l.Network()
	w := network.Attach(vpn, "KEYBRIDGE_INBOUND=all")
	w.Serve(client.Addr4, lab.Port)
	for i, apply := range []func(){func() { l.Ctl(0, "sync") }, func() { network.MustAdd(w) }} {
		client.Rekey()
		l.Store("vpn", client.File())
		apply()
		// The workload only listens, so the gateway finds it only by its handshake.
		assert.Equal(t, lab.Gateway4, l.Gateway.SeenAs(client.Addr4))
		network.MustAdd(w)
		assert.Equal(t, i+1, list(l, 0)[0].Tunnel.Rotations)
	}
}

func TestTunnelChangesItsNameInARepeatedAdd(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn", func(c *lab.Client) { c.Extra = "ListenPort = 5000" })
	w := l.Network().Attach(vpn)
	defer w.Flood(lab.Inside4, underlay4)()
	renamed := l.Network(JSON{"tunnel": JSON{"name": "vpn0", "engine": "userspace"}})
	renamed.MustAdd(w)
	assert.Nil(t, w.Link("wg0"))
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	assert.Zero(t, l.InClear())
	require.NoError(t, renamed.Check(w))
	require.NoError(t, renamed.Del(w))
	l.RequireClean(w)
}

func TestAddWithoutASecretAfterAnotherTookTheTunnel(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	client, network := l.Secret("other"), l.Network()
	w := network.Attach(vpn)
	l.KillTunnel(w.Host)
	w.FlushFirewall()
	other, second := secondNetwork(l), secondInterface(w)
	second.SetArgs("KEYBRIDGE_SECRET=other")
	other.MustAdd(second)

	w.SetArgs()
	_, err := network.Add(w)
	lab.RequireCode(t, err, 100, "DEL it first")
	assert.Contains(t, l.Ctl(1, "sync"), "another attachment")
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	require.NoError(t, other.Check(second))
}

func TestDelWhenTheFolderCannotBeLocked(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network := l.Network()
	w := network.Attach(vpn)
	require.NoError(t, os.Chmod(filepath.Dir(recordPath(l, w)), 0o300))
	cmd := network.Command("DEL", w)
	var output []byte
	err := l.Node.Do(func() (err error) {
		runtime.LockOSThread() // For good: the thread's children are subject to file modes.
		err = errors.Join(unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_DAC_OVERRIDE, 0, 0, 0), unix.Prctl(unix.PR_CAPBSET_DROP, unix.CAP_DAC_READ_SEARCH, 0, 0, 0))
		if err == nil {
			output, err = cmd.CombinedOutput()
		}
		return err
	})
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "without the lock")
	assert.Empty(t, w.Contents())
	assert.Empty(t, l.Leases())
	l.Ctl(0, "sync")
	l.RequireClean(w)
}

func TestHiddenNamespaceIsAProblem(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	w := l.Workload(vpn)
	w.Host = lab.NewHost(l, l.WriteFile("runtime/netns/pod", ""))
	w.NetNS = w.Path
	l.Network().MustAdd(w)
	inContainer := func(setUp string, args ...string) string {
		cmd := l.CtlCommand(args...)
		cmd.Path, cmd.Args = "/bin/sh", append([]string{"sh", "-c", setUp + ` && exec "$@"`, "sh"}, cmd.Args...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		output, err := l.Node.Run(cmd)
		return fmt.Sprint(err, output)
	}
	for _, setUp := range []string{"mount -t tmpfs none " + l.Path("runtime"), "mount -t tmpfs none " + l.Path("runtime", "netns"), "umount " + w.Path} {
		assert.Regexp(t, "(?s)^exit status 1.*cannot be seen from here", inContainer(setUp, "sync"), setUp)
		assert.Contains(t, inContainer(setUp, "list"), reconcile.FlagHidden, setUp)
	}
	w.Destroy()
	assert.Regexp(t, "(?s)^<nil>.*namespace is gone", inContainer("true", "sync"))
}
