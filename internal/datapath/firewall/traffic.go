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

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

// The kill switch records when the tunnel's datagrams pass, so that silence can be measured without a process. Each
// timestamp is an element of a set, keyed by an endpoint and a kind of datagram. What is left of its timeout tells its age.
const (
	sentData     uint32 = 1
	receivedData uint32 = 2
	// sentInitiation is renewed by each handshake that leaves, and sentFirstInitiation by the first of a run.
	sentFirstInitiation uint32 = 4
	sentInitiation      uint32 = 5
	receivedKeepalive   uint32 = 7
	receivedResponse    uint32 = 8
	receivedInitiation  uint32 = 9

	timestampLasts = 365 * 24 * time.Hour
	// An endpoint is in runsSet for as long as a run of handshakes lasts. runLasts is longer than WireGuard's pause between them.
	runsSet    = "runs"
	runLasts   = 7 * time.Second
	trafficSet = "traffic"
)

// Traffic is when each kind of datagram has last passed between the tunnel and one endpoint. Each time may be zero.
type Traffic struct {
	Sent, Heard, Kept time.Time
	Called, Calling   time.Time
	Replied, Asked    time.Time
}

func (f family) trafficKey() nftables.SetDatatype {
	return nftables.MustConcatSetType(f.addrType, nftables.TypeInetService, nftables.TypeMark)
}

// timestampKey loads the key of a timestamp for the endpoint at these offsets.
func (f family) timestampKey(addrOffset, portOffset, kind uint32) clause {
	return append(f.endpointKey(addrOffset, portOffset), &expr.Immediate{Register: unix.NFT_REG32_01 + f.size/4, Data: u32(kind)})
}

// A WireGuard message starts with its type.
const initiation, response, transportData = 1, 2, 4

func messageType(want byte) clause { return equal(transport(8, 1), want) }

// carriesData is false for a keepalive, which is a transport message with nothing in it.
func carriesData() clause {
	const keepalive = 8 + 32
	return append(messageType(transportData), between(transport(4, 2), be16(keepalive+1), be16(math.MaxUint16))...)
}

// admitSending adds the rules for the tunnel's own datagrams. One with data meets only the first.
func (r *ruleset) admitSending(c *chain, f family) {
	// The mark alone is not enough: a workload with NET_RAW can set it.
	own := slices.Concat(marked(datapath.Mark), protocol(unix.IPPROTO_UDP), f.toEndpoint(r.endpoints[f]))
	set := r.traffic[f]
	key := func(kind uint32) clause { return f.timestampKey(f.daddr, 2, kind) }
	runs := r.dynamicSet(runsSet+f.suffix, f.endpointType(), runLasts)
	endpoint := f.endpointKey(f.daddr, 2)
	why := f.tag("the tunnel's own datagrams")
	c.add(why, own, carriesData(), renew(set, 0, key(sentData)...), setBit(endpointBit), accept)
	c.add(f.tag("record the first of a run of handshakes"), own, messageType(initiation),
		negate(in(runs, endpoint...)), renew(set, 0, key(sentFirstInitiation)...))
	c.add(f.tag("record a handshake that is sent"), own, messageType(initiation),
		renew(runs, 0, endpoint...), renew(set, 0, key(sentInitiation)...))
	c.add(why, own, setBit(endpointBit), accept)
}

func (r *ruleset) fromEndpoint(f family) clause {
	return slices.Concat(hasBit(endpointBit), protocol(unix.IPPROTO_UDP), f.fromEndpoint(r.endpoints[f]))
}

func (r *ruleset) recordReceived(f family, kind uint32) clause {
	return renew(r.traffic[f], 0, f.timestampKey(f.saddr, 0, kind)...)
}

// admitData is for a chain's first rule, since half of a busy tunnel's packets end there.
func (r *ruleset) admitData(c *chain, f family, link string) {
	c.add(f.tag("from an endpoint"), r.fromEndpoint(f), notFrom(link), carriesData(), r.recordReceived(f, receivedData), accept)
}

// admitReceiving adds the rules for an endpoint's other datagrams.
func (r *ruleset) admitReceiving(c *chain, f family) {
	fromEndpoint := r.fromEndpoint(f)
	record := func(kind uint32) clause { return r.recordReceived(f, kind) }
	c.add(f.tag("record a keepalive"), fromEndpoint, messageType(transportData), record(receivedKeepalive))
	c.add(f.tag("record a handshake's reply"), fromEndpoint, messageType(response), record(receivedResponse))
	c.add(f.tag("record a handshake that the peer begins"), fromEndpoint, messageType(initiation), record(receivedInitiation))
	c.add(f.tag("from an endpoint"), fromEndpoint, accept)
}

// endpointOf reads the start of a key in a set of endpoints, or of their timestamps.
func (f family) endpointOf(key []byte) netip.AddrPort {
	addr, _ := netip.AddrFromSlice(key[:f.size])
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(key[f.size:]))
}

// Traffic returns the timestamps of each of these endpoints. It fails where the kill switch is missing.
func (k *KillSwitch) Traffic(endpoints []netip.AddrPort) ([]Traffic, error) {
	k.renewDeadline()
	found := make([]Traffic, len(endpoints))
	for _, f := range families {
		if !slices.ContainsFunc(endpoints, func(at netip.AddrPort) bool { return familyOf(at.Addr()) == f }) {
			continue
		}
		elements, now, err := k.readTimestamps(f)
		if err != nil {
			return nil, fmt.Errorf("the kill switch has no timestamps of the tunnel's traffic: %w", err)
		}
		for _, e := range elements {
			if len(e.Key) != int(f.size)+8 {
				continue
			}
			if i := slices.Index(endpoints, f.endpointOf(e.Key)); i >= 0 {
				found[i].set(binary.NativeEndian.Uint32(e.Key[f.size+4:]), now.Add(e.Expires-timestampLasts))
			}
		}
	}
	return found, nil
}

// readTimestamps also returns the time from which their ages count. A process that is held up while it reads cannot tell
// that, so it reads again. If that fails too, the timestamps seem older than they are, and no handshake seems unanswered.
func (k *KillSwitch) readTimestamps(f family) (elements []nftables.SetElement, at time.Time, err error) {
	const tries, precise = 3, 10 * time.Millisecond
	for range tries {
		at = time.Now()
		elements, err = k.conn.GetSetElements(&nftables.Set{Table: mainTable, Name: trafficSet + f.suffix})
		if err != nil || time.Since(at) < precise {
			break
		}
	}
	return elements, at, err
}

func (t *Traffic) set(kind uint32, at time.Time) {
	fields := map[uint32]*time.Time{
		sentData: &t.Sent, receivedData: &t.Heard, receivedKeepalive: &t.Kept,
		sentInitiation: &t.Called, sentFirstInitiation: &t.Calling,
		receivedResponse: &t.Replied, receivedInitiation: &t.Asked,
	}
	if field := fields[kind]; field != nil {
		*field = at
	}
}
