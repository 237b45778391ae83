package sockets

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// This file lists and aborts TCP sockets through the kernel's sock_diag, as ss does.

// Sets of TCP states. A connection that is open has a program which may wait for it.
const (
	connecting = 1 << unix.BPF_TCP_SYN_SENT
	open       = 1<<unix.BPF_TCP_ESTABLISHED | 1<<unix.BPF_TCP_CLOSE_WAIT | 1<<unix.BPF_TCP_FIN_WAIT1 | 1<<unix.BPF_TCP_FIN_WAIT2
)

// infoAttribute is INET_DIAG_INFO.
const infoAttribute = 2

// These are the kernel's inet_diag_sockid, inet_diag_req_v2 and inet_diag_msg.
type (
	socketID struct {
		LocalPort, RemotePort [2]byte
		Local, Remote         [16]byte
		Link                  uint32
		Cookie                [2]uint32
	}
	request struct {
		Family, Protocol, Extensions, _ uint8
		States                          uint32
		ID                              socketID
	}
	reply struct {
		Family, State, Timer, Retransmits uint8
		ID                                socketID
		Expires, ReadQueue, WriteQueue    uint32
		UID, Inode                        uint32
	}
)

// A flow is a connection's two ends.
type flow struct{ local, remote netip.AddrPort }

type socket struct {
	flow
	family uint8
	id     socketID
	// nextRetry is how soon the kernel sends a segment again.
	nextRetry time.Duration
	// received counts segments. unacknowledged counts the bytes that have been sent, and not confirmed.
	received, unacknowledged uint32
}

type diag struct{ conn *netlink.Conn }

func openDiag(ns *netns.NS) (d diag, err error) {
	err = ns.Do(func() (err error) {
		d.conn, err = netlink.Dial(unix.NETLINK_SOCK_DIAG, nil)
		return err
	})
	return d, err
}

func (d diag) send(kind netlink.HeaderType, flags netlink.HeaderFlags, r request) ([]netlink.Message, error) {
	r.Protocol = unix.IPPROTO_TCP
	data, _ := binary.Append(nil, binary.NativeEndian, r) // It has a fixed size.
	_ = d.conn.SetDeadline(time.Now().Add(netns.NetlinkTimeout))
	return d.conn.Execute(netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: data})
}

// list returns the sockets in these states whose own address is one of addrs, by their flows.
func (d diag) list(states uint32, addrs map[netip.Addr]bool) (map[flow]socket, error) {
	found := map[flow]socket{}
	// A socket of IPv6 may have a connection of IPv4.
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		r := request{Family: family, Extensions: 1 << (infoAttribute - 1), States: states}
		messages, err := d.send(unix.SOCK_DIAG_BY_FAMILY, netlink.Dump, r)
		if err != nil {
			return nil, fmt.Errorf("cannot list the workload's connections: load the module tcp_diag: %w", err)
		}
		for _, m := range messages {
			if s := decode(m.Data); addrs[s.local.Addr()] {
				found[s.flow] = s
			}
		}
	}
	return found, nil
}

func decode(data []byte) socket {
	var r reply
	size, _ := binary.Decode(data, binary.NativeEndian, &r) // The kernel sends whole messages.
	attributes, _ := netlink.UnmarshalAttributes(data[size:])
	var info unix.TCPInfo
	for _, attribute := range attributes {
		if attribute.Type == infoAttribute {
			// An older kernel has fewer fields.
			padded := append(bytes.Clone(attribute.Data), make([]byte, unix.SizeofTCPInfo)...)
			_, _ = binary.Decode(padded, binary.NativeEndian, &info)
		}
	}
	end := func(addr [16]byte, port [2]byte) netip.AddrPort {
		if r.Family == unix.AF_INET {
			return netip.AddrPortFrom(netip.AddrFrom4([4]byte(addr[:4])), binary.BigEndian.Uint16(port[:]))
		}
		return netip.AddrPortFrom(netip.AddrFrom16(addr).Unmap(), binary.BigEndian.Uint16(port[:]))
	}
	return socket{
		flow:   flow{end(r.ID.Local, r.ID.LocalPort), end(r.ID.Remote, r.ID.RemotePort)},
		family: r.Family, id: r.ID, nextRetry: time.Duration(r.Expires) * time.Millisecond,
		received: info.Segs_in, unacknowledged: r.WriteQueue - info.Notsent_bytes,
	}
}

// abort gives the socket's program the error ECONNABORTED.
func (d diag) abort(s socket) error {
	_, err := d.send(unix.SOCK_DESTROY, netlink.Acknowledge, request{Family: s.family, ID: s.id})
	if errors.Is(err, unix.EOPNOTSUPP) {
		return errors.New("connections that cannot go on are left to time out, since this kernel lacks CONFIG_INET_DIAG_DESTROY")
	}
	// The program may have closed it meanwhile.
	return datapath.Ignore(datapath.Ignore(err, unix.ENOENT), unix.ESTALE)
}
