// Package enrol is the exchange by which a node gets a lease at a keybridge gateway.
//
//	POST https://<the ticket's endpoint>/v1/enrol
//	Authorization: Bearer <the ticket's token>
//
// The body is a [Request], and the reply a [Grant] or else a line of text. Gateways and nodes of
// different releases meet, so both sides ignore the fields that they do not know.
//
//	HEAD https://<the ticket's endpoint>/v1/epoch
//
// The reply has the gateway's epoch in a header. That differs between replicas, and changes whenever one begins
// to serve. The tunnels of an earlier epoch have no session there, and have to enrol again. Another header has the
// revision of its configuration. A request that has both headers waits until one of them changes, or for [LongestWait].
//
//	GET https://<the ticket's endpoint>/v1/ticket
//	Authorization: Bearer <the ticket's token>
//
// The status says whether this node could enrol workloads with that ticket of a cluster's.
package enrol

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"net/netip"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/keybridge-cni/keybridge/pkg/secret"
)

const (
	// Path takes enrolments.
	Path = "/v1/enrol"
	// EpochPath answers with the header [EpochHeader].
	EpochPath = "/v1/epoch"
	// EpochHeader has the gateway's epoch.
	EpochHeader = "Keybridge-Epoch"
	// RevisionHeader changes whenever the gateway has applied another configuration.
	RevisionHeader = "Keybridge-Revision"
	// TicketPath checks a cluster's ticket.
	TicketPath = "/v1/ticket"
	// LongestWait is how long a gateway keeps a request that waits for a change.
	LongestWait = 25 * time.Second
	// MaxNames is the limit of one profile's destinations by name.
	MaxNames = 1024
	// CounterHeader has the counter of an [OutdatedError].
	CounterHeader = "Keybridge-Counter"
	// MaxRequest is the limit of a request's body.
	MaxRequest = 2 << 10
)

// Key is a public WireGuard key. Its text is base64.
type Key [32]byte

func (k Key) String() string { return base64.StdEncoding.EncodeToString(k[:]) }

// MarshalText returns base64.
func (k Key) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText reads base64.
func (k *Key) UnmarshalText(text []byte) error {
	data, err := base64.StdEncoding.Strict().DecodeString(string(text))
	if err != nil || len(data) != len(k) {
		return errors.New("a key must be 32 bytes in base64")
	}
	*k = Key(data)
	return nil
}

// Request asks for a lease, or gives one another key.
type Request struct {
	// Lease is 32 bytes in hex that only the attachment's node knows.
	Lease     string  `json:"lease"`
	PublicKey Key     `json:"publicKey"`
	Counter   Counter `json:"counter,omitempty"`
	// Addresses are those that the workload has, and would like to keep.
	Addresses []netip.Addr `json:"addresses,omitempty"`
	Workload  Workload     `json:"workload,omitzero"`
	// Profile goes with a cluster's ticket, and with no other.
	Profile string `json:"profile,omitempty"`
}

// Workload says who enrols. It is the node's word, and any part may be empty.
type Workload struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
	ID        string `json:"id,omitempty"`
	Node      string `json:"node,omitempty"`
	// Account is what the orchestrator has confirmed: a service account, or a Nomad job. Name may be a pod's.
	Account string `json:"account,omitempty"`
}

// MaxPart is the limit of each part of a [Workload], in bytes. With all of that length, a request is still within its limit.
const MaxPart = 128

// Bounded returns the workload with '?' for each character that is not printable ASCII or that JSON would escape, and no part over
// its limit.
func (w Workload) Bounded() Workload {
	bound := func(text string) string {
		text = strings.Map(func(r rune) rune {
			if r < ' ' || r > '~' || strings.ContainsRune(`"\<>&`, r) {
				return '?'
			}
			return r
		}, text)
		return text[:min(len(text), MaxPart)]
	}
	return Workload{bound(w.Namespace), bound(w.Name), bound(w.ID), bound(w.Node), bound(w.Account)}
}

// ParseRequest reads a body. The error repeats none of it.
func ParseRequest(data []byte) (Request, error) {
	var r Request
	if len(data) > MaxRequest {
		return Request{}, errRequest
	}
	if err := json.Unmarshal(data, &r); err != nil {
		return Request{}, errRequest
	}
	id, err := hex.DecodeString(r.Lease)
	if err != nil || len(id) != sha256.Size || r.PublicKey == (Key{}) {
		return Request{}, errRequest
	}
	r.Workload = r.Workload.Bounded()
	return r, nil
}

var errRequest = errors.New("the request must be at most 2 KiB of JSON, with a lease of 32 bytes in hex and a publicKey in base64")

// Grant is what a WireGuard file would say, less the private key and the endpoint.
type Grant struct {
	PublicKey  Key            `json:"publicKey"`
	Addresses  []netip.Prefix `json:"addresses"`
	AllowedIPs []netip.Prefix `json:"allowedIPs"`
	DNS        []netip.Addr   `json:"dns"`
	// Keepalive and KeyLifetime are in seconds.
	Keepalive   uint16 `json:"keepalive"`
	KeyLifetime uint32 `json:"keyLifetime"`
	// BlocksOtherTraffic lets a node tell a change of otherTraffic from a destination that has left the profile.
	BlocksOtherTraffic bool `json:"blocksOtherTraffic,omitempty"`
	// Profile repeats that of the request.
	Profile string `json:"profile,omitempty"`
	Names   Names  `json:"names,omitempty"`
}

// Names maps each destination that is a host's name to the addresses that stand for it.
type Names map[string][]netip.Addr

var hostName = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^([a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9])?\.)+[a-z]([a-z0-9-]{0,61}[a-z0-9])?$`)
})

// IsHostName reports whether text can be a key of [Names]: two labels or more, in lower case and without a final dot.
func IsHostName(text string) bool { return len(text) <= 253 && hostName().MatchString(text) }

// A Version says which replica serves, and with which configuration. Neither part has an order.
type Version struct{ Epoch, Revision string }

// Hash is all that a gateway keeps of a token.
func Hash(token secret.Value) [sha256.Size]byte { return sha256.Sum256([]byte(token.Reveal())) }

// TicketID names a ticket in lists and logs.
func TicketID(token secret.Value) string {
	hash := Hash(token)
	return hex.EncodeToString(hash[:8])
}

// Fingerprint stands for a certificate's key.
func Fingerprint(certificate *x509.Certificate) string {
	return Key(sha256.Sum256(certificate.RawSubjectPublicKeyInfo)).String()
}
