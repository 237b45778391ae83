package routing

import (
	"hash/crc32"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// An Exit is a gateway's link to a hub, by its name. A table of its own leads there, and goes with the link.
type Exit string

func (e Exit) table() int { return 1<<30 | int(crc32.ChecksumIEEE([]byte(e))>>2) }

// Compare compares that table in this process's namespace, and the link's reverse path filter.
func (e Exit) Compare() (differences datapath.Differences, _ error) {
	ns := netns.Own()
	link, err := ns.Netlink.LinkByName(string(e))
	if err != nil {
		return nil, err
	}
	// The main table leads elsewhere, so a strict filter would drop every reply.
	filter := conf4 + string(e) + "/rp_filter"
	if sysctl(filter) != "2" {
		differences.Add(datapath.PartLinkSettings, func() error { return setSysctl(filter, "2") })
	}
	addresses, err := ns.Addresses(link)
	for _, address := range addresses {
		addr, _ := netipx.FromStdIP(address.IP)
		f := familyOf(addr)
		present, _ := ns.Netlink.RouteListFiltered(f.number, &netlink.Route{Table: e.table()}, netlink.RT_FILTER_TABLE)
		if len(present) == 0 {
			wanted := route{e.table(), f.all, link.Attrs().Index, f.hub}
			differences.Add(datapath.PartRoutes, func() error { return ns.Netlink.RouteReplace(wanted.netlink()) })
		}
	}
	return differences, err
}

// exitPriority is the first of as many as a fence has. They come after all fences, and before the rules of other VPNs.
func (f Fence) exitPriority() int { return f.firstPriority() + fenceRules*fences }

// exitRules send what has come from the gateway's link to the exit that its mark names, from 1 on.
func (f Fence) exitRules(of family) []*netlink.Rule {
	if !f.carries(of) {
		return nil
	}
	list := ruleList{family: of}
	for i, exit := range f.Exits {
		// The second rule is for when the link is gone, and its table with it.
		toExit, nowhere := list.addLookup(f.exitPriority(), f.Link, exit.table()), list.addLookup(f.exitPriority()+1, f.Link, 0)
		nowhere.Type = nl.FR_ACT_BLACKHOLE
		for _, rule := range []*netlink.Rule{toExit, nowhere} {
			rule.Mark = uint32(i + 1)
			rule.Mask = new(uint32(datapath.RouteBits))
		}
	}
	// Without the gateway's table, this machine would refuse a late reply from a provider's tunnel, and do so in clear.
	for _, own := range spec.AddressesOf(spec.FirstMember) {
		if len(f.Exits) > 0 && of.all.Contains(own) {
			refusals := list.addLookup(f.exitPriority()+2, "lo", 0)
			refusals.Src = netipx.AddrIPNet(own)
			refusals.Type = nl.FR_ACT_BLACKHOLE
		}
	}
	return list.rules
}
