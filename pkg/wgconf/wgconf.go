// Package wgconf reads WireGuard files in the format of wg-quick, as VPN providers hand
// them out.
//
// It reads them as the keybridge plugin does, so a file that passes here can be stored as
// a secret. Keys stay inside [secret.Value], and a [Problem] gives the line and the field
// but never the text that stood there. Nothing in a file is ever run.
package wgconf

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// Limits of one file.
const (
	MaxSize       = 1 << 20
	MaxPeers      = 1024
	MaxAllowedIPs = 32768

	maxAddresses = 64
	maxDNS       = 32
	maxProblems  = 100
)

// Config is a usable tunnel: it has a key, an address, a peer and somewhere to route.
type Config struct {
	// PrivateKey is in base64.
	PrivateKey secret.Value
	// PublicKey is derived from PrivateKey, in base64.
	PublicKey string
	// Addresses keep their host bits.
	Addresses []netip.Prefix
	DNS       []netip.Addr
	// Search holds the entries of DNS that are domains.
	Search []string
	// MTU and ListenPort are zero where the file leaves them open.
	MTU        int
	ListenPort uint16
	Peers      []Peer
	// Warnings name the lines that have no effect.
	Warnings []Problem
}

// Peer is one [Peer] section.
type Peer struct {
	// PublicKey is in base64.
	PublicKey string
	// PresharedKey is in base64, or empty.
	PresharedKey secret.Value
	// Endpoint is zero for a peer that calls first.
	Endpoint Endpoint
	// AllowedIPs have their host bits cleared.
	AllowedIPs []netip.Prefix
	// PersistentKeepalive is in seconds, and zero when off.
	PersistentKeepalive uint16
}

// Endpoint is where a peer listens.
type Endpoint struct {
	// Host is a name or an address, without brackets.
	Host string
	Port uint16
}

// String returns host:port, or nothing for the zero Endpoint.
func (e Endpoint) String() string {
	if e.Host == "" {
		return ""
	}
	return net.JoinHostPort(e.Host, strconv.Itoa(int(e.Port)))
}

// Problem is an error in a file, or a warning about it.
type Problem struct {
	// Line counts from 1. It is zero for a problem with the file as a whole.
	Line int
	// Field is the key's usual spelling, where the line has a known one.
	Field string
	// Reason gives the cause and the cure.
	Reason string
}

func (p Problem) Error() string {
	text := p.Reason
	if p.Field != "" {
		text = p.Field + ": " + text
	}
	if p.Line != 0 {
		text = fmt.Sprintf("line %d: %s", p.Line, text)
	}
	return text
}
