package reconcile

import (
	"fmt"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// A narrowing is a change after which a secret protects less than before. Nothing can tell a narrower file from one
// that was read half written, and whoever takes a destination out of a gateway's profile means to close it. So a
// running workload retains what those give up, and it stays blocked.

// retaining returns the wanted spec with all that the running tunnel must go on protecting.
func retaining(from *spec.Tunnel, wanted Wanted) *spec.Spec {
	p := wanted.Proposal
	givenUp := cidr.Without(cidr.Without(from.Spec.Protection, p.Spec.Protection), p.Waived)
	// A member's hub has judged the change, and has let go of what was meant.
	if p.Spec.IsMember() && p.Spec.Member.Hub == from.Spec.Member.Hub {
		meant := cidr.Without(givenUp, cidr.Either(p.HubRetains, from.Spec.Retained))
		givenUp = cidr.Without(givenUp, meant)
	}
	if givenUp.IsEmpty() || isMeant(from, wanted) {
		return p.Spec
	}
	s := *p.Spec
	s.Retained = cidr.Either(s.Retained, givenUp)
	s.Protection = cidr.Either(s.Protection, givenUp)
	if givenUp.ProtectsDNS {
		s.Zones = p.Zones
	}
	return &s
}

// isMeant reports whether a narrowing is known to be no accident.
func isMeant(from *spec.Tunnel, wanted Wanted) bool {
	p := wanted.Proposal
	opensOtherTraffic := slices.ContainsFunc(from.Spec.Servers, func(old spec.Server) bool {
		next := p.Spec.Server(old.Name)
		return old.Ticket.BlocksOtherTraffic && next != nil && next.Ticket.ID == old.Ticket.ID && !next.Ticket.BlocksOtherTraffic
	})
	if wanted.AllowsNarrower || opensOtherTraffic {
		return true
	}
	// The other stores deliver whole documents.
	followsProfile := from.Spec.HasTicket() && p.Spec.HasTicket()
	return !p.IsFromFiles && !followsProfile && !p.Spec.IsMember()
}

// checkCutOff keeps a tunnel working while its file looks cut off inside a line, and would have it carry less.
func checkCutOff(from *spec.Tunnel, wanted Wanted) error {
	p := wanted.Proposal
	old, next := from.Server(), p.Spec.Server(from.Choices.Server)
	lastField, isUnfinished := p.Unfinished[old.Name]
	if wanted.AcceptsCutOff || !p.IsFromFiles || !isUnfinished || next == nil || endsAsBefore(old, next, lastField) {
		return nil
	}
	lost := spec.Protection{Protected: cidr.Subtract(old.Routed, next.Routed)}
	// A file that ends among its peers has all of its [Interface].
	if !slices.Contains(peerFields, lastField) {
		lost.ProtectsDNS = len(old.DNS) > 0 && len(next.DNS) == 0
	}
	lost = cidr.Without(lost, p.Waived)
	if lost.IsEmpty() {
		return nil
	}
	return fault.New(fault.Unusable,
		"the secret gives up %s, and its last line is unfinished, so it may have been cut off and is held back: "+
			"write it again, whole and with a final line break, or run keybridgectl sync --force", describe(lost))
}

var peerFields = []string{"PublicKey", "PresharedKey", "AllowedIPs", "Endpoint", "PersistentKeepalive"}

// endsAsBefore recognises the many whole files that lack a final line break: nothing is missing
// that could have followed, and the last line has a single value that is known to be complete.
func endsAsBefore(old, next *spec.Server, lastField string) bool {
	if len(next.Peers) < len(old.Peers) {
		return false
	}
	last := next.Peers[len(next.Peers)-1]
	was, _ := findPeer(old, last.PublicKey)
	switch lastField {
	case "Endpoint":
		return last.Port == was.Port
	case "PersistentKeepalive":
		return last.Keepalive == was.Keepalive
	}
	return lastField == "PublicKey" || lastField == "PresharedKey"
}

func findPeer(server *spec.Server, publicKey string) (spec.Peer, bool) {
	for _, peer := range server.Peers {
		if peer.PublicKey == publicKey {
			return peer, true
		}
	}
	return spec.Peer{}, false
}

func describe(p spec.Protection) string {
	const shown = 4
	var names []string
	if p.ProtectsDNS {
		names = append(names, "DNS")
	}
	for _, name := range p.Names[:min(len(p.Names), shown)] {
		names = append(names, strings.TrimSuffix(name.Domain, "."))
	}
	if more := len(p.Names) - shown; more > 0 {
		names = append(names, fmt.Sprintf("and %d more names", more))
	}
	for _, prefix := range p.Protected[:min(len(p.Protected), shown)] {
		names = append(names, prefix.String())
	}
	if more := len(p.Protected) - shown; more > 0 {
		names = append(names, fmt.Sprintf("and %d more ranges", more))
	}
	return strings.Join(names, " ")
}
