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
	trialsSet = "trials"
	// trialLasts is longer than a search for another server.
	trialLasts = 20 * time.Second
)

// admitTrials lets handshakes out to the servers that the agent is trying beside the tunnel.
func (r *ruleset) admitTrials(c *chain, f family) {
	set := r.dynamicSet(trialsSet+f.suffix, f.endpointType(), trialLasts)
	c.add(f.tag("a trial handshake"), marked(datapath.Mark), protocol(unix.IPPROTO_UDP), f.toEndpoint(set), accept)
}

// AdmitHandshakeProbe lets datagrams with the tunnel's mark out to an endpoint, for a few seconds.
func (k *KillSwitch) AdmitHandshakeProbe(to netip.AddrPort) error {
	set := &nftables.Set{Table: mainTable, Name: trialsSet + familyOf(to.Addr()).suffix}
	element := []nftables.SetElement{endpointElement(to)}
	// Adding an element that is there would not renew it.
	err := errors.Join(k.conn.SetAddElements(set, element), k.conn.SetDeleteElements(set, element), k.conn.SetAddElements(set, element))
	if err == nil {
		err = k.conn.Flush()
	}
	if err != nil {
		return fmt.Errorf("cannot let a trial handshake past the kill switch: %w", err)
	}
	return nil
}
