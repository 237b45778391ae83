package integration

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file has the model test's workloads, what they have been promised, and the packets that test that.

const (
	modelPort  = 9
	deadSecret = "dead"
)

var (
	// The tickets are of one profile, so that each takes a lease over from the other.
	ticketSecrets = []string{"ticket-1", "ticket-2"}
	destinations  = []string{lab.Inside4, lab.Outside4, lab.Inside6, lab.Outside6}
	// shapes maps AllowedIPs to the destinations that it protects.
	shapes = map[string][]string{
		lab.FullTunnel:  destinations,
		lab.SplitTunnel: {lab.Inside4, lab.Inside6},
		"10.77.0.0/16, 203.0.113.0/25, 203.0.113.128/25":                 {lab.Inside4, lab.Outside4},
		"203.0.113.0/25, 10.77.0.0/16, 2001:db8:6::/64, 2001:db8:5::/64": {lab.Inside4, lab.Inside6, lab.Outside6},
	}
)

// A job is what an ADD asks for. A bypass is of Outside4.
type job struct {
	secret string
	bypass bool
}

func (j job) args(more ...string) []string {
	if j.bypass {
		more = append(more, "KEYBRIDGE_BYPASS="+lab.Outside4+"/32")
	}
	return append(more, "KEYBRIDGE_SECRET="+j.secret)
}

func (j job) withoutBypass(addrs []string) []string {
	return slices.DeleteFunc(slices.Clone(addrs), func(addr string) bool { return j.bypass && addr == lab.Outside4 })
}

// An account is a secret. Members have theirs in common.
type account struct {
	name string
	// file is the client's, in the store. Some accounts have a second server beside it.
	file   string
	client *lab.Client
}

// A slot is a place for one workload after another.
type slot struct {
	*account
	isMember bool
	w        *lab.Workload
	// attached is set from an ADD that succeeded until a call that may have taken the interface away.
	attached bool
	// halfReplaced is set after an ADD that was stopped while it replaced the interface.
	halfReplaced bool
	inForce      job
	underlay     string

	// mu keeps a packet from being sent under a promise that has just ended.
	mu sync.Mutex
	// promised holds the destinations that have been tunnelled, and not given up since.
	promised map[string]bool
	// leaving holds those that have been given up, and are still tunnelled. A sync may have fetched the secret
	// that gave them up, and apply it after the store has one that asks for them again.
	leaving map[string]bool
	// flushed is set while the workload's own firewall may be missing. Only its routes hold then, and
	// only for IPv4: after an unreachable IPv6 route the kernel picks the underlay's source, and looks again.
	flushed bool
	sockets []*net.UDPConn
	// called is set while a call works on the workload.
	called bool
}

func (s *slot) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *slot) protectedBy(j job) []string {
	protected := destinations
	if j.secret == s.name {
		protected = shapes[s.client.AllowedIPs]
	}
	return j.withoutBypass(protected)
}

func (s *slot) promiseOnly(addrs []string) {
	s.locked(func() {
		for addr := range s.promised {
			if !slices.Contains(addrs, addr) {
				delete(s.promised, addr)
				s.leaving[addr] = true
			}
		}
	})
}

// observe promises whatever the workload routes into its tunnel now, if its last whole secret asks for that.
func (s *slot) observe() {
	if !s.attached {
		return
	}
	s.w.Must(func() error {
		link, _ := netlink.LinkByName("wg0")
		wanted := s.protectedBy(s.inForce)
		for _, addr := range destinations {
			if s.promised[addr] || link == nil {
				continue
			}
			routes, err := netlink.RouteGet(net.ParseIP(addr))
			switch {
			case err != nil:
			case routes[0].LinkIndex != link.Attrs().Index:
				delete(s.leaving, addr)
			case !slices.Contains(wanted, addr):
				s.leaving[addr] = true
			case !s.leaving[addr]:
				s.locked(func() { s.promised[addr] = true })
			}
		}
		return nil
	})
}

// start gives the workload a socket that routes can steer, and for each of its addresses one that they cannot.
func (s *slot) start() {
	s.locked(func() {
		s.closeSockets()
		if !s.attached {
			s.attached, s.flushed = true, false
			s.promised = map[string]bool{}
			s.leaving = map[string]bool{}
		}
		s.w.Must(func() error {
			link, err := netlink.LinkByName("eth0")
			if err != nil {
				return err
			}
			addresses, err := netlink.AddrList(link, netlink.FAMILY_ALL)
			addresses = slices.DeleteFunc(addresses, func(a netlink.Addr) bool { return !a.IP.IsGlobalUnicast() })
			if err != nil {
				return err
			}
			s.underlay = addresses[0].IP.String()
			for _, source := range []net.IP{nil, addresses[0].IP, addresses[1].IP} {
				socket, err := net.ListenUDP("udp", &net.UDPAddr{IP: source})
				if err != nil {
					return err
				}
				s.sockets = append(s.sockets, socket)
			}
			return nil
		})
	})
}

// stop ends the workload's traffic, as a runtime does before its DEL.
func (s *slot) stop() {
	s.locked(func() {
		s.closeSockets()
		s.attached, s.halfReplaced = false, false
		s.promised = nil
	})
}

func (s *slot) closeSockets() {
	for _, socket := range s.sockets {
		_ = socket.Close()
	}
	s.sockets = nil
}

// startTraffic has a workload send every 2 ms while a call works on it, and otherwise every 20.
func (m *model) startTraffic() {
	for _, addr := range destinations {
		m.listen(addr)
	}
	done := make(chan struct{})
	m.Cleanup(func() { close(done) })
	go func() {
		ticks := time.Tick(2 * time.Millisecond)
		for tick := 0; ; tick++ {
			select {
			case <-done:
				return
			case <-ticks:
			}
			for _, s := range m.slots {
				s.send(tick%10 == 0)
			}
		}
	}()
}

// send writes to each destination from each socket of its family.
func (s *slot) send(anyway bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !anyway && !s.called {
		return
	}
	for i, socket := range s.sockets {
		for _, addr := range destinations {
			bound, isIPv6 := i > 0, strings.Contains(addr, ":")
			if bound && isIPv6 != (i == 2) {
				continue
			}
			promise := "not promised"
			if s.promised[addr] && (!s.flushed || !bound && !isIPv6) {
				promise = "promised"
			} else if !anyway {
				continue
			}
			text := fmt.Appendf(nil, "%s:%s, bound %t, at %s", promise, s.name, bound, time.Now().Format("05.000"))
			_, _ = socket.WriteToUDPAddrPort(text, netip.AddrPortFrom(netip.MustParseAddr(addr), modelPort))
		}
	}
}

// listen judges each packet by the promise under which it was sent, and by its source.
func (m *model) listen(addr string) {
	var conn *net.UDPConn
	m.Internet.Must(func() (err error) {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(addr), Port: modelPort})
		return err
	})
	m.Cleanup(func() { _ = conn.Close() })
	go func() {
		buffer := make([]byte, 256)
		for n, from, err := conn.ReadFromUDPAddrPort(buffer); err == nil; n, from, err = conn.ReadFromUDPAddrPort(buffer) {
			promise, sender, _ := strings.Cut(string(buffer[:n]), ":")
			if m.isTunnelled(from.Addr().Unmap().String()) {
				m.count(promise + ", arrived through the tunnel")
				continue
			}
			m.count(promise + ", arrived in clear")
			if promise == "promised" {
				m.mu.Lock()
				m.leaks = append(m.leaks, fmt.Sprint(sender, " to ", addr, " from ", from))
				m.mu.Unlock()
			}
		}
	}()
}

func (m *model) isTunnelled(source string) bool {
	inner := strings.HasPrefix(source, "10.77.") || strings.HasPrefix(source, "fd77:")
	return inner || slices.Contains([]string{m.spare.Endpoint, m.gateway.Own4, m.gateway.Own6}, source)
}
