package probe

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file is the part of NAT-PMP (RFC 6886) that maps a port.

const (
	natpmpPort   = 5351
	opUDP, opTCP = 1, 2
	// leaseTime is what is asked for. It is short, since a renewal is also how a restart of the gateway shows.
	leaseTime = 60
	// A request is repeated after a pause that doubles, for about eight seconds.
	firstPause, requests = 250 * time.Millisecond, 5
)

// ErrRefused marks a gateway's own word that there is no port, as opposed to its silence.
var ErrRefused = errors.New("the gateway refuses")

var refusals = map[uint16]string{
	1: "it speaks another version", 2: "port forwarding is off for this key or server", 3: "it has no public address",
	4: "it has no port left", 5: "it maps no ports",
}

// Lease is a public port, for TCP and UDP.
type Lease struct {
	spec.Mapping
	Lifetime time.Duration
}

// MapPort renews the mapping that it is given, or for the zero one asks for a new port.
func (t Tunnel) MapPort(ctx context.Context, gateway netip.Addr, held spec.Mapping) (Lease, error) {
	s, err := t.dial(ctx, unix.SOCK_DGRAM, 0, netip.AddrPortFrom(gateway, natpmpPort))
	if err != nil {
		return Lease{}, err
	}
	defer s.close()
	wish := held
	if held.Public == 0 {
		// Above the ports that the kernel gives to outbound connections.
		port := uint16(61000 + rand.IntN(4536))
		wish = spec.Mapping{Public: port, Internal: port}
	}
	lease, err := s.mapBoth(wish)
	if err != nil || lease.Public == lease.Internal || lease.Public == held.Public {
		return lease, err
	}
	// With one number for both, it does not matter whether the gateway translates the port.
	for _, op := range []byte{opUDP, opTCP} {
		_, _ = s.request(op, spec.Mapping{Internal: lease.Internal}, 0) // At worst it lapses.
	}
	return s.mapBoth(spec.Mapping{Public: lease.Public, Internal: lease.Public})
}

func (s *socket) mapBoth(wish spec.Mapping) (Lease, error) {
	udp, err := s.request(opUDP, wish, leaseTime)
	if err != nil {
		return udp, err
	}
	tcp, err := s.request(opTCP, udp.Mapping, leaseTime)
	if err == nil && tcp.Public != udp.Public {
		// That number was taken for TCP, and the other may be free for UDP.
		_, _ = s.request(opUDP, spec.Mapping{Internal: wish.Internal}, 0)
		udp, err = s.request(opUDP, tcp.Mapping, leaseTime)
	}
	tcp.Lifetime = min(tcp.Lifetime, udp.Lifetime)
	switch {
	case err != nil:
		return Lease{}, err
	case tcp.Public != udp.Public:
		return Lease{}, fmt.Errorf("%w: it gives TCP and UDP different ports", ErrRefused)
	case tcp.Public == 0 || tcp.Lifetime == 0:
		return Lease{}, fmt.Errorf("%w: it grants an empty lease", ErrRefused)
	}
	return tcp, nil
}

// request makes one mapping, or with no lifetime deletes it.
func (s *socket) request(op byte, wish spec.Mapping, lifetime uint32) (Lease, error) {
	be := binary.BigEndian
	message := be.AppendUint32(be.AppendUint16(be.AppendUint16([]byte{0, op, 0, 0}, wish.Internal), wish.Public), lifetime)
	reply := make([]byte, 16)
	for try := range requests {
		_, err := s.Write(message)
		_ = s.SetReadDeadline(time.Now().Add(firstPause << try))
		for err == nil {
			var n int
			n, err = s.Read(reply)
			if n < 4 || reply[0] != 0 || reply[1] != 128+op {
				continue
			}
			if result := be.Uint16(reply[2:]); result != 0 {
				return Lease{}, fmt.Errorf("%w: %s", ErrRefused, cmp.Or(refusals[result], fmt.Sprint("result ", result)))
			}
			// A reply without a lifetime may be a late answer to an earlier deletion.
			granted := be.Uint32(reply[12:])
			if n == len(reply) && (granted != 0 || lifetime == 0 || try == requests-1) {
				return Lease{
					spec.Mapping{Public: be.Uint16(reply[10:]), Internal: wish.Internal},
					time.Duration(min(granted, leaseTime)) * time.Second,
				}, nil
			}
		}
		if errors.Is(err, unix.ECONNREFUSED) {
			return Lease{}, errors.New("the gateway does not speak NAT-PMP")
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return Lease{}, err
		}
	}
	return Lease{}, errors.New("the gateway does not answer NAT-PMP")
}
