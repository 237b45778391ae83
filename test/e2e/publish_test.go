//go:build e2e

package e2e

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// The node's uplink has a LAN's addresses too, beside those that stand for public ones.
const lanNode4, lanCaller4, lanNode6, lanCaller6 = "192.168.9.2", "192.168.9.1", "fd09::2", "fd09::1"

func TestPortWithoutAnAddressAdmitsOnlyPrivateCallers(t *testing.T) {
	// The port 8080 is private, and 8081 is for everyone.
	const flags = " --publish 8080:8000 --publish 8080:8000/udp --publish 0.0.0.0:8081:8001 --publish 0.0.0.0:8081:8001/udp" +
		" -- sh -c 'echo $$ >run/pid; exec sleep 600'"
	for name, tt := range map[string]struct {
		script          string
		hasIPv6, isRoot bool
	}{
		"built in":     {"sudo keybridgectl run provider.conf", false, true},
		"with portmap": {"sudo keybridgectl run provider.conf --network ./portmap.conflist", true, true},
		"without root": {"keybridgectl run provider.conf", true, false},
	} {
		t.Run(name, func(t *testing.T) {
			d := newDesktop(t)
			d.allowSudo()
			d.configure("portmap.conflist", strings.Replace(d.Shipped("conflist/portmap.conflist"), `, "1.1.0"`, "", 1))
			d.Node.Configure("uplink", lanNode4+"/24", lanNode6+"/64")
			d.Internet.Configure("node", lanCaller4+"/24", lanCaller6+"/64")
			program := d.startProgram("exec " + tt.script + flags)
			d.Eventually("its IPv6 addresses are usable", func() bool { return run(t, program, "ip", "address", "show", "tentative") == "" })

			type call struct {
				from, to  string
				port      uint16
				isAllowed bool
			}
			calls := []call{
				{lanCaller4, lanNode4, 8080, true},
				{lab.Outside4, lab.Node4, 8081, true},
				{lab.Outside4, lab.Node4, 8080, false},
				{lab.Outside4, lanNode4, 8080, false}, // As a cloud's NAT or a router forwards it.
				{lanCaller4, lab.Node4, 8080, !tt.isRoot},
			}
			if tt.hasIPv6 {
				calls = append(calls, call{lanCaller6, lanNode6, 8080, true}, call{lab.Outside6, lab.Node6, 8080, false})
			}
			for _, network := range []string{"tcp", "udp"} {
				for _, c := range calls {
					arrivals := countAt(program, nftables.TableFamilyINet, c.port-80)
					d.Internet.Attempt(lab.Call{Network: network, Source: c.from, Addr: c.to, Port: c.port})
					if c.isAllowed {
						d.Eventually(fmt.Sprintf("%s %+v arrives", network, c), func() bool { return arrivals.Packets() > 0 })
						continue
					}
					control := countAt(program, nftables.TableFamilyIPv4, 8001)
					d.Internet.Attempt(lab.Call{Network: "udp", Addr: lab.Node4, Port: 8081})
					d.Eventually("the control arrives", func() bool { return control.Packets() > 0 })
					assert.Zero(t, arrivals.Packets(), "%s %+v", network, c)
				}
			}
			arrivals := countAt(program, nftables.TableFamilyINet, 8000)
			own := "127.0.0.1"
			if tt.isRoot {
				own = lab.Node4
			}
			_, _ = d.Node.Ask(lab.Call{Addr: own, Port: 8080, Timeout: time.Second}) // Nothing listens.
			d.Eventually("the machine's own call arrives", func() bool { return arrivals.Packets() > 0 })
		})
	}
}

// countAt counts the packets for a port that get past a namespace's firewall.
func countAt(h *lab.Host, family nftables.TableFamily, port uint16) *lab.Arrivals {
	toPort := []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2},
		&expr.Cmp{Register: 1, Data: []byte{byte(port >> 8), byte(port)}},
	}
	return h.Count(nftables.ChainHookInput, map[nftables.TableFamily][]expr.Any{family: toPort})
}

// startProgram returns the namespace of a run whose program writes its id into run/pid.
func (d *desktop) startProgram(script string) *lab.Host {
	d.t.Helper()
	cmd := d.shell(script)
	cmd.Stdout, cmd.Stderr = d.Lab, d.Lab
	d.Node.Start(cmd)
	var pid string
	d.Eventually("its program has started", func() bool {
		require.NotContains(d.t, d.Printed(), "keybridgectl: ")
		pid = strings.TrimSpace(d.do("cat run/pid 2>/dev/null || true"))
		return pid != ""
	})
	d.t.Cleanup(func() {
		d.do("kill " + pid)
		_ = cmd.Wait()
	})
	return lab.HostAt(d.t, filepath.Join("/proc", pid, "ns", "net"))
}
