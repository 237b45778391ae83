package lab

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
)

// Attach adds a host on a network of its own behind this one, for which it is the router. link is this host's end.
// The network's addresses end in 1 here and in 2 there.
func (h *Host) Attach(l *Lab, link, net4, net6 string) *Host {
	other := NewHost(l, l.Path(filepath.Base(h.Path)+"-"+link))
	h.connect(link, other)
	h.Configure(link, net4+"1/24", net6+"1/64")
	other.Configure("uplink", net4+"2/24", net6+"2/64")
	other.Route("0.0.0.0/0", net4+"1")
	other.Route("::/0", net6+"1")
	return other
}

// Settings lists all that a program may have changed in a host: its contents, its XFRM policies and its network's sysctls.
func (h *Host) Settings() []string {
	found := h.Contents()
	h.Must(func() error {
		policies, err := netlink.XfrmPolicyList(netlink.FAMILY_ALL)
		if err != nil {
			return err
		}
		for _, policy := range policies {
			found = append(found, policy.String())
		}
		return filepath.WalkDir("/proc/sys/net", func(path string, entry fs.DirEntry, err error) error {
			value, _ := os.ReadFile(path) // Some can only be written.
			if entry.Name() != "nf_conntrack_count" {
				found = append(found, fmt.Sprintf("%s=%s", path, value))
			}
			return err
		})
	})
	return found
}

// Received returns how many packets have come in by a link.
func (h *Host) Received(link string) uint64 { return h.Link(link).Attrs().Statistics.RxPackets }

// DropReturns is for a test that destroys a namespace. A server's late datagram to it would come back by the node's
// default route, and count as a packet in clear.
func (l *Lab) DropReturns() {
	leavesByUplink := []expr.Any{&expr.Meta{Key: expr.MetaKeyOIFNAME, Register: 1}, &expr.Cmp{Register: 1, Data: []byte("uplink\x00")}}
	l.Node.DropForwarded(ComesBy("uplink"), leavesByUplink)
}
