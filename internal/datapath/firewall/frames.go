package firewall

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// A packet socket hands its frames straight to a link, below the hooks of the kill switch's main table. So each link beside the
// tunnel has an egress chain that drops the frames without a route.
//
// From Linux 6.17 on, one chain could name all links by a prefix, also those to come. With such a chain in the namespace,
// "nft list ruleset" of nftables 1.0.6 never ends. So a link that comes later gets its chain from the agent or the next sync.

var framesTable = &nftables.Table{Family: nftables.TableFamilyNetdev, Name: "keybridge"}

// filterFrames adds the chain of one link. Its name has the index, since a chain stays with a link that is renamed.
func (r *ruleset) filterFrames(link *netlink.LinkAttrs) {
	const dhcpClient, dhcpServer, shortestIPv4Header = 68, 67, 0x45
	c := r.chain(fmt.Sprint("link-", link.Index), nftables.ChainTypeFilter, nftables.ChainHookEgress, nftables.ChainPriorityFilter)
	c.Device = link.Name
	// Only a packet with a route has a class, and each such packet has passed the main table.
	hasRoute := clause{meta(expr.MetaKeyRTCLASSID), &expr.Cmp{Op: expr.CmpOpGte, Register: 1, Data: u32(0)}}
	c.add("what "+link.Name+" sends by a route", hasRoute, accept)
	// The frame itself is read, because the sender chooses what "meta protocol" says.
	isEthernet := equal(meta(expr.MetaKeyOIFTYPE), binaryutil.NativeEndian.PutUint16(unix.ARPHRD_ETHER)...)
	etherType := func(want uint16) clause { return equal(header(expr.PayloadBaseLLHeader, 12, 2), be16(want)...) }
	c.add("ARP", isEthernet, etherType(unix.ETH_P_ARP), accept)
	// No router forwards a broadcast frame, whatever its IP header says.
	c.add("DHCP, as the dhcp IPAM sends it", isEthernet, etherType(unix.ETH_P_IP),
		equal(header(expr.PayloadBaseLLHeader, 0, 6), bytes.Repeat([]byte{0xff}, 6)...),
		equal(header(expr.PayloadBaseNetworkHeader, 0, 1), shortestIPv4Header),
		equal(header(expr.PayloadBaseNetworkHeader, 9, 1), unix.IPPROTO_UDP),
		equal(header(expr.PayloadBaseNetworkHeader, ipv4.headerSize, 4), slices.Concat(be16(dhcpClient), be16(dhcpServer))...),
		accept)
	c.add("the frames of packet sockets", drop)
}

// FilterFrames stops packet sockets on each link beside the tunnel. It does nothing on a kernel that cannot.
func (k *KillSwitch) FilterFrames(tunnel string) (changed bool, err error) {
	// A try fails if a link goes or is renamed meanwhile.
	const tries = 3
	for range tries {
		var change frameChange
		change, err = k.compareFrameFilter(tunnel)
		if err != nil || len(change.missing) == 0 {
			return false, err
		}
		err = k.changeFrameFilter(change)
		if err == nil || LacksFrameFilter() {
			return err == nil, nil
		}
	}
	return false, fmt.Errorf("cannot stop packet sockets: %w", err)
}

// HasUnfilteredLink reports whether [KillSwitch.FilterFrames] would change something.
func (k *KillSwitch) HasUnfilteredLink(tunnel string) bool {
	change, err := k.compareFrameFilter(tunnel)
	return err == nil && len(change.missing) > 0 && !LacksFrameFilter()
}

// A frameChange leaves the chains that are right alone, so that their links drop nothing meanwhile.
type frameChange struct {
	// outdated has the chains that have been changed, and those of links that have gone.
	missing, outdated []*chain
	// isDamaged is set for a table that is dormant or cannot be read, and is made anew.
	isDamaged bool
}

func (k *KillSwitch) compareFrameFilter(tunnel string) (frameChange, error) {
	links, err := k.ns.Netlink.LinkList()
	if err != nil {
		return frameChange{}, err
	}
	wanted := &ruleset{table: framesTable}
	for _, link := range links {
		attrs := link.Attrs()
		if attrs.Name != tunnel && attrs.Flags&net.FlagLoopback == 0 {
			wanted.filterFrames(attrs)
		}
	}
	found, err := k.read(framesTable, false)
	if err != nil {
		return frameChange{missing: wanted.chains, isDamaged: !errors.Is(err, errMissing)}, nil
	}
	return frameChange{missing: chainsNotIn(found, wanted.chains), outdated: chainsNotIn(wanted, found.chains)}, nil
}

func chainsNotIn(r *ruleset, chains []*chain) []*chain {
	return slices.DeleteFunc(slices.Clone(chains), func(c *chain) bool {
		twin := r.chainNamed(c.Name)
		return twin != nil && twin.summary() == c.summary()
	})
}

func (k *KillSwitch) changeFrameFilter(change frameChange) error {
	if change.isDamaged {
		discard(k.conn, framesTable)
	}
	k.conn.AddTable(framesTable)
	for _, c := range change.outdated {
		k.conn.FlushChain(c.Chain)
		k.conn.DelChain(c.Chain)
	}
	(&ruleset{chains: change.missing}).queueChains(k.conn)
	return k.conn.Flush()
}

// LacksFrameFilter reports whether the kernel is one that cannot stop packet sockets: older than 5.16, or built without
// CONFIG_NF_TABLES_NETDEV, CONFIG_NETFILTER_EGRESS or CONFIG_IP_ROUTE_CLASSID.
var LacksFrameFilter = sync.OnceValue(func() bool {
	err := netns.Scratch(func(ns *netns.NS) error {
		r := &ruleset{table: framesTable}
		r.filterFrames(&netlink.LinkAttrs{Name: "lo"})
		return OnDemand(ns).changeFrameFilter(frameChange{missing: r.chains})
	})
	return errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.ENOENT)
})
