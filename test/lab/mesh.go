package lab

import (
	"net"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
)

const (
	proxyMark = 0x539
	proxyPort = 15053
)

// An AmbientProxy imitates the DNS capture of Istio's ambient mode: rules in the workload lead every query to a proxy
// there, whose own queries they know by a mark, and track in a zone of their own.
type AmbientProxy struct {
	queries atomic.Int32
}

// Queries counts those that have reached the proxy.
func (p *AmbientProxy) Queries() int32 { return p.queries.Load() }

// CaptureDNS starts one for IPv4, which passes every query on to upstream.
func (h *Host) CaptureDNS(upstream string) *AmbientProxy {
	p := new(AmbientProxy)
	marking := &net.Dialer{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		_ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_MARK, proxyMark) })
		return err
	}}
	handler := dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		p.queries.Add(1)
		client := &dns.Client{Net: w.RemoteAddr().Network(), Dialer: marking}
		_ = h.Do(func() error {
			reply, _, err := client.Exchange(query, upstream+":53")
			if err != nil {
				return err
			}
			return w.WriteMsg(reply)
		})
	})
	datagrams, streams := &dns.Server{Handler: handler}, &dns.Server{Handler: handler}
	h.Must(func() (err error) {
		datagrams.PacketConn, err = net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1), Port: proxyPort})
		return err
	})
	h.Must(func() (err error) {
		streams.Listener, err = net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: proxyPort})
		return err
	})
	for _, server := range []*dns.Server{datagrams, streams} {
		go func() { _ = server.ActivateAndServe() }()
	}
	h.t.Cleanup(func() { _, _ = datagrams.PacketConn.Close(), streams.Listener.Close() })
	h.Must(addCapture)
	return p
}

func addCapture() error {
	compare := func(key expr.MetaKey, op expr.CmpOp, data []byte) []expr.Any {
		return []expr.Any{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Op: op, Register: 1, Data: data}}
	}
	mark := binaryutil.NativeEndian.PutUint32(proxyMark)
	ofProxy := compare(expr.MetaKeyMARK, expr.CmpOpEq, mark)
	ofOthers := compare(expr.MetaKeyMARK, expr.CmpOpNeq, mark)
	leaving := compare(expr.MetaKeyOIFNAME, expr.CmpOpNeq, []byte("lo\x00"))
	udp := compare(expr.MetaKeyL4PROTO, expr.CmpOpEq, []byte{unix.IPPROTO_UDP})
	fromDNS := field(expr.PayloadBaseTransportHeader, 0, []byte{0, 53})
	toDNS := field(expr.PayloadBaseTransportHeader, 2, []byte{0, 53})
	ownZone := []expr.Any{
		&expr.Immediate{Register: 1, Data: binaryutil.NativeEndian.PutUint16(1)},
		&expr.Ct{Key: expr.CtKeyZONE, Register: 1, SourceRegister: true},
	}
	toProxy := []expr.Any{&expr.Immediate{Register: 1, Data: binaryutil.BigEndian.PutUint16(proxyPort)}, &expr.Redir{RegisterProtoMin: 1}}

	c := new(nftables.Conn)
	table := c.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "mesh"})
	add := func(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority *nftables.ChainPriority, rule ...[]expr.Any) {
		chain := c.AddChain(&nftables.Chain{Table: table, Name: name, Type: kind, Hooknum: hook, Priority: priority})
		c.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: slices.Concat(rule...)})
	}
	add("capture", nftables.ChainTypeNAT, nftables.ChainHookOutput, nftables.ChainPriorityNATDest, leaving, ofOthers, toDNS, toProxy)
	add("queries", nftables.ChainTypeFilter, nftables.ChainHookOutput, nftables.ChainPriorityRaw, ofProxy, udp, toDNS, ownZone)
	add("answers", nftables.ChainTypeFilter, nftables.ChainHookPrerouting, nftables.ChainPriorityRaw, ofOthers, udp, fromDNS, ownZone)
	return c.Flush()
}

// DeleteKillSwitch leaves the host's other tables alone.
func (h *Host) DeleteKillSwitch() { h.deleteTable(nftables.TableFamilyINet) }

func (h *Host) deleteTable(family nftables.TableFamily) {
	h.Must(func() error {
		c := new(nftables.Conn)
		c.DelTable(&nftables.Table{Family: family, Name: "keybridge"})
		return c.Flush()
	})
}
