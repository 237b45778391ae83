package firewall

import (
	"encoding/binary"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// The kill switch notes when the tunnel's datagrams pass, so that silence can be measured without a
// process. Each note is an element of a set, keyed by an endpoint and a kind, and its age is told by
// how much of its timeout is left.
const (
	// noteSent is renewed by each datagram with data, and noteHeard by each answer of any kind.
	noteSent uint32 = iota + 1
	noteHeard
	// noteWaiting and noteCalling are made by the first data and the first handshake that leave, and
	// deleted by the next answer.
	noteWaiting
	noteCalling

	noteLasts = 365 * 24 * time.Hour
	// freshLasts spaces noteWaiting out, since the kernel frees deleted elements only once a second.
	freshLasts = 200 * time.Millisecond
	trafficSet = "traffic"
)

// Traffic is what has passed between the tunnel and one endpoint. Each time may be zero.
type Traffic struct {
	// Sent is when data last left, and Heard when anything last came back.
	Sent, Heard time.Time
	// Waiting and Calling are when the first data and the first handshake left that are still unanswered.
	Waiting, Calling time.Time
}

func (f family) trafficKey() nftables.SetDatatype {
	return nftables.MustConcatSetType(f.addrType, nftables.TypeInetService, nftables.TypeMark)
}

// note loads the key of a note on the endpoint at these offsets.
func (f family) note(addrOffset, portOffset, kind uint32) clause {
	return append(f.endpointKey(addrOffset, portOffset), &expr.Immediate{Register: unix.NFT_REG32_01 + f.size/4, Data: u32(kind)})
}

// A WireGuard message starts with its type: 1 calls, 2 answers, 3 is a cookie and 4 carries data or nothing.
func messageType(mask, want byte) clause {
	return masked(transport(8, 1), []byte{mask}, expr.CmpOpEq, []byte{want})
}

// noteSending adds the rules for the datagrams that own matches.
func (r *ruleset) noteSending(c *chain, f family, own clause) {
	const keepalive = 8 + 32
	set, key := r.traffic[f], func(kind uint32) clause { return f.note(f.daddr, 2, kind) }
	fresh, endpoint := r.dynamicSet("fresh"+f.suffix, r.endpoints[f].KeyType, freshLasts), f.endpointKey(f.daddr, 2)
	c.add(f.tag("note a handshake that is sent"), own, messageType(0xff, 1), addTo(set, key(noteCalling)...))
	c.add(f.tag("note data that is sent"), own, messageType(0xff, 4), between(transport(4, 2), be16(keepalive+1), be16(math.MaxUint16)),
		change(unix.NFT_DYNSET_OP_UPDATE, set, key(noteSent)), negate(in(fresh, endpoint...)), addTo(fresh, endpoint...), addTo(set, key(noteWaiting)...))
}

// noteHearing adds the rule for the datagrams that fromEndpoint matches.
func (r *ruleset) noteHearing(c *chain, f family, fromEndpoint clause) {
	set, key := r.traffic[f], func(kind uint32) clause { return f.note(f.saddr, 0, kind) }
	c.add(f.tag("note an answer"), fromEndpoint, messageType(1, 0),
		change(unix.NFT_DYNSET_OP_UPDATE, set, key(noteHeard)), deleteFrom(set, key(noteWaiting)...), deleteFrom(set, key(noteCalling)...))
}

// endpointOf reads the start of a key in a set of endpoints, or of notes on them.
func (f family) endpointOf(key []byte) netip.AddrPort {
	addr, _ := netip.AddrFromSlice(key[:f.size])
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(key[f.size:]))
}

// Traffic returns the notes on each of these endpoints. It fails where the kill switch is missing, or
// is that of a release which took none.
func (k *KillSwitch) Traffic(endpoints []netip.AddrPort) ([]Traffic, error) {
	found := make([]Traffic, len(endpoints))
	for _, f := range families {
		if !slices.ContainsFunc(endpoints, func(at netip.AddrPort) bool { return familyOf(at.Addr()) == f }) {
			continue
		}
		elements, err := k.conn.GetSetElements(&nftables.Set{Table: mainTable, Name: trafficSet + f.suffix})
		if err != nil {
			return nil, fmt.Errorf("the kill switch has no notes on the tunnel's traffic: %w", err)
		}
		now := time.Now()
		for _, e := range elements {
			if len(e.Key) != int(f.size)+8 {
				continue
			}
			if i := slices.Index(endpoints, f.endpointOf(e.Key)); i >= 0 {
				found[i].set(binary.NativeEndian.Uint32(e.Key[f.size+4:]), now.Add(e.Expires-noteLasts))
			}
		}
	}
	return found, nil
}

func (t *Traffic) set(kind uint32, at time.Time) {
	switch kind {
	case noteSent:
		t.Sent = at
	case noteHeard:
		t.Heard = at
	case noteWaiting:
		t.Waiting = at
	case noteCalling:
		t.Calling = at
	}
}
