package reconcile

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A narrowing is a change after which something may leave in clear that could not before. A file
// that is read while it is being written, or whose writer has died, asks for one by accident.

var peerFields = []string{"PublicKey", "PresharedKey", "AllowedIPs", "Endpoint", "PersistentKeepalive"}

// checkNarrowing refuses a narrowing whose secret shows signs of having been cut off. Both have a tunnel.
func checkNarrowing(applied *state.Revision, wanted Wanted) error {
	from, p := applied.Tunnel, wanted.Proposal
	lost := cidr.Without(from.Spec.Protection, p.Spec.Protection)
	// What is protected but no longer carried does not leak, but it stops working.
	next := p.Spec.Server(from.Choices.Server)
	if len(p.Spec.Servers) == 1 {
		next = &p.Spec.Servers[0]
	}
	if next != nil {
		lost.Protected = cidr.Union(lost.Protected, cidr.Subtract(from.Server().Routed, next.Routed))
	}
	lost = cidr.Without(lost, p.Waived)
	if lost.IsEmpty() {
		return nil
	}
	sign := signOfCutOff(from, p, lost)
	// Nothing tells which files have always been unusable in another secret, whose tunnel a killed ADD can leave, or in one that is
	// recorded in part.
	sharesFile := slices.ContainsFunc(from.Spec.Servers, func(old spec.Server) bool { return p.Spec.Server(old.Name) != nil })
	knowsFiles := sharesFile && from.Spec.Omitted == 0 && !from.Spec.IsFiltered
	if sign == "" && len(p.Unusable) > 0 && (!knowsFiles || wanted.Secret.Ref != applied.Secret.Ref) {
		sign = fmt.Sprintf("its file %q is unusable", slices.Min(slices.Collect(maps.Keys(p.Unusable))))
	}
	if sign == "" {
		return nil
	}
	return fault.New(fault.Unusable,
		"the secret gives up %s, and %s, so it may have been cut off and is held back: "+
			"write it again, whole and with a final line break, or run keybridgectl sync --force",
		describe(lost), sign)
}

// signOfCutOff looks at every file, since the kill switch protects what any of them does.
func signOfCutOff(from *spec.Tunnel, p *spec.Proposal, lost spec.Protection) string {
	for _, old := range from.Spec.Servers {
		if p.Unusable[old.Name] != nil {
			return fmt.Sprintf("its file %q has become unusable", old.Name)
		}
	}
	for _, next := range slices.Concat(p.Spec.Servers, p.Unselected) {
		if next.Ticket.ID != "" {
			continue // A ticket that is cut off is unusable, and a grant comes whole.
		}
		lastField, unfinished := p.Unfinished[next.Name]
		// A file that ends among its peers has all of its [Interface].
		amongPeers := !unfinished || slices.Contains(peerFields, lastField)
		old := cmp.Or(from.Spec.Server(next.Name), from.Server())
		sign := signInFile(old, &next, lastField, unfinished)
		if sign != "" && (len(lost.Protected) > 0 || !amongPeers) {
			return sign
		}
	}
	return ""
}

func signInFile(old, next *spec.Server, lastField string, unfinished bool) string {
	hasHost := func(p spec.Peer) bool { return p.Host != "" }
	lostEndpoint := slices.ContainsFunc(old.Peers, hasHost) && !slices.ContainsFunc(next.Peers, hasHost)
	for _, was := range old.Peers {
		now, kept := findPeer(next, was.PublicKey)
		if kept && hasHost(was) && !hasHost(now) {
			lostEndpoint = true
		}
	}
	switch {
	case lostEndpoint:
		return "a peer has lost its Endpoint"
	case unfinished && !endsAsBefore(old, next, lastField):
		return "its last line is unfinished"
	}
	return ""
}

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
	for _, prefix := range p.Protected[:min(len(p.Protected), shown)] {
		names = append(names, prefix.String())
	}
	if more := len(p.Protected) - shown; more > 0 {
		names = append(names, fmt.Sprintf("and %d more ranges", more))
	}
	return strings.Join(names, " ")
}
