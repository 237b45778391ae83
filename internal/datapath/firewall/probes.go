package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

const (
	probesSet = "probes"
	// admissionLasts is longer than a search for another server.
	admissionLasts = 20 * time.Second
)

// admitProbes lets handshakes out to the servers that are being probed beside the tunnel.
func (r *ruleset) admitProbes(c *chain, f family) {
	set := r.dynamicSet(probesSet+f.suffix, f.endpointType(), admissionLasts)
	c.add(f.tag("a handshake probe"), marked(datapath.Mark), protocol(unix.IPPROTO_UDP), f.toEndpoint(set), accept)
}

// AdmitHandshakeProbe lets datagrams with the tunnel's mark out to an endpoint, for a few seconds.
func (k *KillSwitch) AdmitHandshakeProbe(to netip.AddrPort) error {
	set := &nftables.Set{Table: mainTable, Name: probesSet + familyOf(to.Addr()).suffix}
	element := []nftables.SetElement{endpointElement(to)}
	// Adding an element that is there would not renew it.
	err := errors.Join(k.conn.SetAddElements(set, element), k.conn.SetDeleteElements(set, element), k.conn.SetAddElements(set, element))
	if err == nil {
		err = k.conn.Flush()
	}
	if err != nil {
		return fmt.Errorf("cannot let a handshake probe past the kill switch: %w", err)
	}
	return nil
}
