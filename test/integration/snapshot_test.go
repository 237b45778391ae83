package integration

import (
	"context"
	"fmt"
	"net"
	"slices"

	"github.com/google/nftables"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.zx2c4.com/wireguard/wgctrl"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// An engine is the device behind a workload's wg0.
type engine interface {
	Device() (*wgtypes.Device, error)
	Configure(wgtypes.Config) error
}

func engineOf(l *lab.Lab, w *lab.Workload) engine {
	if lab.Engine == "kernel" {
		return kernelEngine{w.Host}
	}
	return worker.In(stateOf(l).Path(keyOf(w)))
}

type kernelEngine struct{ host *lab.Host }

func (k kernelEngine) with(f func(*wgctrl.Client) error) error {
	return k.host.Do(func() error {
		client, err := wgctrl.New()
		if err != nil {
			return err
		}
		defer client.Close()
		return f(client)
	})
}

func (k kernelEngine) Device() (d *wgtypes.Device, err error) {
	err = k.with(func(c *wgctrl.Client) error {
		d, err = c.Device("wg0")
		return err
	})
	return d, err
}

func (k kernelEngine) Configure(config wgtypes.Config) error {
	return k.with(func(c *wgctrl.Client) error { return c.ConfigureDevice("wg0", config) })
}

func stateOf(l *lab.Lab) state.Dir { return state.Dir(l.Path("state")) }

func keyOf(w *lab.Workload) state.Key {
	return state.Key{Network: "lab", ContainerID: w.ContainerID, IfName: w.IfName}
}

// lock keeps every call and the agent from a workload.
func lock(l *lab.Lab, w *lab.Workload) (unlock func()) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*lab.Timeout)
	defer cancel()
	entry, err := stateOf(l).Lock(ctx, keyOf(w))
	require.NoError(l, err)
	if entry == nil {
		return func() {}
	}
	return entry.Unlock
}

func recordOf(l *lab.Lab, w *lab.Workload) *state.Record {
	r, err := stateOf(l).Load(keyOf(w))
	require.NoError(l, err)
	return r
}

// A snapshot is all that a failed call must leave as it was. Each part is empty where the workload lacks it.
type snapshot struct {
	// Applied and Pending are the record's.
	Applied, Pending *state.Revision
	Phase            state.Phase
	// The rest is what the kernel and the engine show.
	PublicKey                                  string
	Interface, Link, Peers, Routes, KillSwitch []string
}

func takeSnapshot(l *lab.Lab, w *lab.Workload) (s snapshot) {
	defer lock(l, w)()
	if r := recordOf(l, w); r != nil {
		s = snapshot{Applied: r.Applied, Pending: r.Pending, Phase: r.Phase}
	}
	if d, err := engineOf(l, w).Device(); err == nil && len(d.Peers) > 0 {
		s.PublicKey = d.PublicKey.String()
		s.Peers = describePeers(d.Peers)
	}
	w.Must(func() error {
		s.Interface = describeLink(w.IfName)
		s.Link = describeLink("wg0")
		s.Routes = describeRoutes()
		s.KillSwitch = describeKillSwitch()
		return nil
	})
	return s
}

func describePeers(peers []wgtypes.Peer) (lines []string) {
	for _, peer := range peers {
		// A key's public half tells two apart, and may be printed.
		lines = append(lines, fmt.Sprint(peer.PublicKey, peer.PresharedKey.PublicKey(), peer.Endpoint, peer.PersistentKeepaliveInterval))
		for _, prefix := range peer.AllowedIPs {
			lines = append(lines, fmt.Sprint(peer.PublicKey, " ", &prefix))
		}
	}
	slices.Sort(lines)
	return lines
}

func describeLink(name string) (lines []string) {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return nil
	}
	addresses, _ := netlink.AddrList(link, netlink.FAMILY_ALL)
	for _, address := range addresses {
		if address.IP.IsGlobalUnicast() {
			lines = append(lines, address.IPNet.String())
		}
	}
	slices.Sort(lines)
	return append(lines, fmt.Sprint(link.Attrs().HardwareAddr, link.Attrs().MTU, link.Attrs().Flags&net.FlagUp))
}

func describeRoutes() (lines []string) {
	routes, _ := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE)
	for _, route := range routes {
		if route.Table > 255 {
			lines = append(lines, fmt.Sprint(route.Table, route.Dst, route.Type))
		}
	}
	rules, _ := netlink.RuleList(netlink.FAMILY_ALL)
	for _, rule := range rules {
		lines = append(lines, rule.String())
	}
	slices.Sort(lines)
	return lines
}

// describeKillSwitch has each rule's comment, which ends in a digest of the rule, and the sets that packets do not fill.
func describeKillSwitch() (lines []string) {
	c, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return nil
	}
	defer c.CloseLasting() //nolint:errcheck // Nothing has been written.
	tables, _ := c.ListTablesOfFamily(nftables.TableFamilyINet)
	chains, _ := c.ListChainsOfTableFamily(nftables.TableFamilyINet)
	for _, chain := range chains {
		rules, _ := c.GetRules(chain.Table, chain)
		for _, rule := range rules {
			lines = append(lines, fmt.Sprintf("%s %q", chain.Table.Name, rule.UserData))
		}
	}
	for _, table := range tables {
		sets, _ := c.GetSets(table)
		for _, set := range slices.DeleteFunc(sets, func(s *nftables.Set) bool { return s.HasTimeout }) {
			elements, _ := c.GetSetElements(set)
			for _, e := range elements {
				lines = append(lines, fmt.Sprintf("%s %x", set.Name, e.Key))
			}
		}
	}
	slices.Sort(lines)
	return lines
}
