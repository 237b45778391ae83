package integration

import (
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const realBridge = `"${CNI_PATH##*:}/bridge"`

// onAdd gives the lab a bridge that runs script for ADD, and is itself for the other verbs.
func onAdd(l *lab.Lab, script string) string {
	return l.Script("bridge", `[ "$CNI_COMMAND" = ADD ] || exec `+realBridge+"\n"+script)
}

// occupyTable makes the kill switch's table the property of a socket, which bars all others from it.
func occupyTable(l *lab.Lab, w *lab.Workload) (release func()) {
	const ownerFlag = 2
	var conn *netlink.Conn
	w.Must(func() (err error) { conn, err = netlink.Dial(unix.NETLINK_NETFILTER, nil); return err })
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: unix.NFTA_TABLE_NAME, Data: []byte("keybridge-next\x00")}, {Type: unix.NFTA_TABLE_FLAGS, Data: []byte{0, 0, 0, ownerFlag}},
	})
	require.NoError(l, err)
	message := func(kind netlink.HeaderType, data ...byte) netlink.Message {
		return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request}, Data: data}
	}
	_, err = conn.SendMessages([]netlink.Message{
		message(unix.NFNL_MSG_BATCH_BEGIN, 0, 0, 0, unix.NFNL_SUBSYS_NFTABLES),
		message(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_NEWTABLE, append([]byte{unix.NFPROTO_INET, 0, 0, 0}, attributes...)...),
		message(unix.NFNL_MSG_BATCH_END, 0, 0, 0, unix.NFNL_SUBSYS_NFTABLES),
	})
	require.NoError(l, err)
	return func() { _ = conn.Close() }
}

func TestTunnelUndoesEachFailedStep(t *testing.T) {
	remove := func(path string) func() { return func() { _ = os.Remove(path) } }
	tests := []struct {
		name, says string
		// arrange breaks one step, and returns the repair.
		arrange func(*lab.Lab, *lab.Workload) func()
	}{
		{"record", "state folder", func(l *lab.Lab, w *lab.Workload) func() {
			require.NoError(l, os.MkdirAll(l.Path("state", "lab", w.ContainerID+":eth0", "record.json.new"), 0o700))
			return func() {}
		}},
		{"kill switch", "kill switch", occupyTable},
		{"delegate, at once", "no bridge today", func(l *lab.Lab, _ *lab.Workload) func() {
			return remove(onAdd(l, `echo '{"code":999,"msg":"no bridge today"}'; exit 1`))
		}},
		{"delegate, after its work", "signal: killed", func(l *lab.Lab, _ *lab.Workload) func() {
			return remove(onAdd(l, realBridge+` >/dev/null; kill -9 $$`))
		}},
		{"delegate's result", "unmarshal", func(l *lab.Lab, _ *lab.Workload) func() {
			return remove(onAdd(l, realBridge+` >/dev/null; echo garbage`))
		}},
		{"engine", "in use", func(_ *lab.Lab, w *lab.Workload) func() {
			var taken net.PacketConn
			w.Must(func() (err error) { taken, err = net.ListenPacket("udp", ":5000"); return err })
			return func() { _ = taken.Close() }
		}},
		{"masquerade", "masquerade", func(l *lab.Lab, _ *lab.Workload) func() {
			l.Node.Must(func() error {
				var c nftables.Conn
				c.AddChain(&nftables.Chain{Name: "postrouting", Table: c.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge-masquerade-lab"})})
				return c.Flush()
			})
			return l.Node.FlushFirewall
		}},
		{"addresses", "another subnet", func(l *lab.Lab, _ *lab.Workload) func() {
			path := l.Path("secrets", "default", "vpn.conf")
			good, err := os.ReadFile(path)
			require.NoError(l, err)
			l.Store("vpn", strings.Replace(string(good), "10.77.0.2", "10.88.0.2", 1))
			return func() { l.Store("vpn", string(good)) }
		}},
		{"last write", "state folder", func(l *lab.Lab, _ *lab.Workload) func() { return remove(l.WriteFile("state/.keys", "")) }},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			l := newLab(t)
			client := l.Secret("vpn", func(c *lab.Client) { c.Extra = "ListenPort = 5000" })
			network, w := l.Network(), l.Workload(vpn)
			repair := tt.arrange(l, w)
			_, err := network.Add(w)
			require.ErrorContains(t, err, tt.says)
			repair()
			if tt.name == "kill switch" { // The same fault has stopped the undoing.
				require.NoError(t, network.Del(w))
			}
			l.RequireClean(w)

			network.MustAdd(w)
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
		})
	}
}

// Had the delegate begun its work, the node would have a bridge.
func TestDelegateWaitsForTheKillSwitch(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	l.Script("eager", `[ "$CNI_COMMAND" != ADD ] || touch `+l.Path("begun")+"; exec "+realBridge)
	for _, delegate := range []string{"bridge", "eager"} {
		w := l.Workload(vpn)
		defer occupyTable(l, w)()
		_, err := l.Network(sharedKeys, JSON{"delegate": l.Bridge(JSON{"type": delegate})}).Add(w)
		require.ErrorContains(t, err, "kill switch")
		assert.NotContains(t, err.Error(), "delegate")
	}
	assert.Nil(t, l.Node.Link("kb0"))
	assert.NoFileExists(t, l.Path("begun"))
	l.Network(sharedKeys).Attach(vpn)
	assert.NotNil(t, l.Node.Link("kb0"))
}

func TestFailedRepeatKeepsTheKillSwitch(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network := l.Network()
	w := network.Attach(vpn)
	onAdd(l, realBridge+` >/dev/null; exit 1`)
	w.SetArgs(vpn, "IP=10.88.0.99")
	_, err := network.Add(w)
	require.Error(t, err)
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside4, Device: "eth0"})
	assert.Contains(t, w.Contents(), "table keybridge")
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

// descendants lists a process and all below it, parents first.
func descendants(pid int) []int {
	all := []int{pid}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		text, _ := os.ReadFile(list)
		for _, field := range strings.Fields(string(text)) {
			child, _ := strconv.Atoi(field)
			all = append(all, descendants(child)...)
		}
	}
	return all
}

func TestTunnelSurvivesKills(t *testing.T) {
	const rounds = 40
	l := lab.New(t)
	l.Secret("vpn", withDNS)
	network, random := l.Network(), rand.New(rand.NewPCG(5, 6))

	took := map[string]time.Duration{}
	for _, w := range []*lab.Workload{l.Workload(vpn), l.Workload(vpn)} {
		for _, verb := range []string{"ADD", "DEL"} {
			start := time.Now()
			_, err := l.Call(network.Command(verb, w))
			require.NoError(t, err)
			took[verb] = time.Since(start)
		}
	}
	cutShort := map[string]int{}
	kill := func(verb string, w *lab.Workload) {
		cmd := network.Command(verb, w)
		l.Node.Must(cmd.Start)
		time.Sleep(time.Duration(random.Float64() * float64(took[verb])))
		victims := []int{cmd.Process.Pid}
		if random.IntN(2) == 0 {
			victims = descendants(cmd.Process.Pid)
		}
		for _, pid := range victims {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
		if cmd.Wait() != nil {
			cutShort[verb]++
		}
	}
	for round := range rounds {
		w := l.Workload(vpn)
		kill("ADD", w)
		if random.IntN(2) == 0 {
			network.MustAdd(w)
			require.NoError(t, network.Check(w), "round %d", round)
		}
		kill("DEL", w)
		if random.IntN(2) == 0 {
			require.NoError(t, network.Del(w))
		} else {
			require.NoError(t, network.GC())
		}
		require.Empty(t, l.Leftovers(w), "round %d", round)
		w.Destroy()
	}
	t.Log("calls that were cut short:", cutShort)
	assert.Positive(t, cutShort["ADD"])
	assert.Positive(t, cutShort["DEL"])
}

func mountState(l *lab.Lab, flags uintptr) {
	require.NoError(l, os.MkdirAll(l.Path("state"), 0o700))
	require.NoError(l, unix.Mount("tmpfs", l.Path("state"), "tmpfs", flags, "size=64k"))
	l.Cleanup(func() { _ = unix.Unmount(l.Path("state"), unix.MNT_DETACH) })
}

func TestFullStateFolder(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	mountState(l, 0)
	network := l.Network(sharedKeys)
	running, refused := network.Attach(vpn), l.Workload(vpn)
	fillState(l)

	_, err := network.Add(refused)
	lab.RequireCode(t, err, 5, "no space", "stateDir")
	lab.RequireCode(t, network.Status(), 50, "no space")
	require.NoError(t, network.Del(refused))
	require.NoError(t, network.Del(running))
	l.RequireClean(running, refused)
}

func TestReadOnlyStateFolder(t *testing.T) {
	l := newLab(t)
	mountState(l, 0)
	network := l.Network()
	running, refused := network.Attach(), l.Workload()
	mountState(l, unix.MS_REMOUNT|unix.MS_RDONLY)

	_, err := network.Add(refused)
	lab.RequireCode(t, err, 5, "read-only", "stateDir")
	require.NoError(t, network.Del(refused))
	require.NoError(t, network.Del(running))
	assert.Equal(t, []string{l.Path("state", "lab", running.ContainerID+":eth0")}, l.Leftovers(running, refused))

	mountState(l, unix.MS_REMOUNT)
	require.NoError(t, network.GC())
	l.RequireClean(running, refused)
}

func TestDamagedRecord(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network := l.Network()
	for content, says := range map[string]string{"": "damaged", `{"format":1,"netw`: "damaged", "null": "damaged", `{"format":99}`: "later keybridge"} {
		w := network.Attach(vpn)
		l.WriteFile("state/lab/"+w.ContainerID+":eth0/record.json", content)
		lab.RequireCode(t, network.Check(w), 5, says)
		_, err := network.Add(w)
		lab.RequireCode(t, err, 5, says, "DEL")
		require.NoError(t, network.Del(w))
		l.RequireClean(w)
	}
}

func TestExhaustedPool(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network := l.Network(sharedKeys, JSON{"delegate": l.Bridge(JSON{"ipam": JSON{"type": "host-local", "dataDir": l.Path("leases"), "subnet": "10.88.0.0/30"}})})
	only, refused := network.Attach(vpn), l.Workload(vpn)
	_, err := network.Add(refused)
	require.ErrorContains(t, err, "no IP addresses available")
	assert.Empty(t, refused.Contents())
	require.NoError(t, network.Del(refused))
	require.NoError(t, network.Check(only))
	require.NoError(t, network.Del(only))
	l.RequireClean(only, refused)
}

func TestDelegateThatRefusesItsConfiguration(t *testing.T) {
	l := newLab(t)
	network, w := l.Network(JSON{"delegate": l.Bridge(JSON{"ipam": JSON{"type": "host-local"}})}), l.Workload()
	_, err := network.Add(w)
	require.ErrorContains(t, err, "no IP ranges")
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func TestHungDelegate(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	// The delegate's own child hangs, and keeps the pipes open.
	onAdd(l, realBridge+` >/dev/null; sleep 600 & echo $! >`+l.Path("child")+`; wait`)
	w := l.Workload(vpn)
	_, err := l.Network(JSON{"timeout": "1s"}).Add(w)
	lab.RequireCode(t, err, 11, "delegate bridge", "no answer")
	l.RequireClean(w)
	child, err := os.ReadFile(l.Path("child"))
	require.NoError(t, err)
	assert.NoDirExists(t, "/proc/"+strings.TrimSpace(string(child)))
}

func TestBrokenDelegateDoesNotBlockDel(t *testing.T) {
	t.Parallel()
	for name, script := range map[string]string{"missing": "", "hung": "exec sleep 600", "failing": `echo '{"code":999,"msg":"table not found"}'; exit 1`} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			l.Secret("vpn")
			working := "exec " + realBridge
			path := l.Script("wrapped", working)
			network := l.Network(JSON{"delegate": l.Bridge(JSON{"type": "wrapped"})})
			w := network.Attach(vpn)
			if l.Script("wrapped", script); script == "" {
				require.NoError(t, os.Remove(path))
			}

			impatient := l.Network(JSON{"timeout": "1s"})
			for range 2 {
				err := impatient.Del(w)
				require.ErrorContains(t, err, "repeat the DEL")
				assert.NotContains(t, err.Error(), "not found", "go-cni would take it for a success")
				assert.Empty(t, w.Contents())
				assert.Empty(t, l.Workers())
			}
			require.NoError(t, impatient.Del(w))
			assert.Len(t, l.Leases(), 2)

			l.Script("wrapped", working)
			require.NoError(t, network.GC())
			l.RequireClean(w)
		})
	}
}

func TestNodesOwnNamespace(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	network, w := l.Network(), l.Workload(vpn)
	w.IfName = "uplink"
	for path, says := range map[string]string{
		l.Node.Path: "node's own", "/proc/self/ns/net": "node's own",
		"/proc/self/ns/mnt": "not a network namespace", l.WriteFile("file", ""): "not a network namespace", l.Path("absent"): "not a network namespace",
	} {
		w.NetNS = path
		_, err := network.Add(w)
		lab.RequireCode(t, err, 8, says)
		require.NoError(t, network.Del(w))
	}
	l.RequireClean()
	assert.Equal(t, lab.Node4, l.Node.SeenAs(lab.Inside4))
}
