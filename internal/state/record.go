// Package state keeps one record for each attachment, and the locks that order the calls on it.
//
//	<stateDir>/<network>/                            locked briefly to add or remove an attachment
//	<stateDir>/<network>/<container id>:<ifname>/    locked for the length of a call
//	    record.json
//	    key-<hash>                                   one for each of the attachment's folders in .keys
//	    helpers.lock                                 held by whatever a call has started
//	    guests/                                      there from the first run or exec
//	    worker.lock, worker.sock                     the userspace engine's
//	    forwarder.lock, forwarder.servers            those of split DNS
//	<stateDir>/_hub/<name>:eth0/                     a hub's, which also has members.json and its namespace netns
//	<stateDir>/.turns                                has a lock for the ADD or DEL of each attachment, and for each key claim
//	<stateDir>/.keys/<hash>/<owner>                  the holders of a key, or of a key at one server
//	<stateDir>/.agent                                locked while an agent runs
//	<stateDir>/.seed                                 makes the ids of leases at a gateway
//	<stateDir>/.outages/<server's hash>              marks a server that has just timed out
//
// The JSON tags here, and those of the types that a [Record] holds, are the stored format. testdata/fields.txt
// lists every stored field, so a test fails if a change elsewhere alters what is stored.
package state

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"net/netip"
	"time"

	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// Key names an attachment, as CNI does.
type Key struct {
	Network     string `json:"network"`
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifname"`
}

func (k Key) String() string { return k.Network + "/" + k.ContainerID + ":" + k.IfName }

// Owner is the label on what belongs to the attachment inside a namespace.
func (k Key) Owner() string { return datapath.OwnerPrefix + digest(k.String()) }

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:12])
}

// Record holds what it takes to check, repair and remove an attachment. It holds no secret.
type Record struct {
	Attachment
	// Applied is the revision that was last committed. Pending is set from before a change touches the
	// namespace until it is promoted or rolled back, so the namespace may then hold parts of both.
	Applied, Pending *Revision
	Status           Status
}

// Revision returns the applied revision, else the pending one, else an empty one.
func (r *Record) Revision() *Revision { return cmp.Or(r.Applied, r.Pending, new(Revision)) }

// Tunnel returns the tunnel of [Record.Revision].
func (r *Record) Tunnel() *spec.Tunnel { return r.Revision().Tunnel }

// AnyTunnel also returns a tunnel that is pending for a workload which has had none.
func (r *Record) AnyTunnel() *spec.Tunnel {
	if r.Pending != nil && r.Pending.Tunnel != nil {
		return r.Pending.Tunnel
	}
	return r.Tunnel()
}

// KeyClaims returns the key claims of both revisions.
func (r *Record) KeyClaims() (claims []spec.KeyClaim) {
	for _, revision := range []*Revision{r.Applied, r.Pending} {
		if revision != nil && revision.Tunnel != nil && !revision.Tunnel.Spec.IsMember() {
			claims = append(claims, revision.Tunnel.Server().KeyClaim())
		}
	}
	return claims
}

// Identity returns who the workload is, as far as its secret has needed that. A hub only borrows the identity of a member, and has none.
func (r *Record) Identity() identity.Identity {
	secret := r.Revision().Secret
	if secret == nil || r.IsHub() {
		return identity.Identity{}
	}
	return secret.Identity
}

// Attachment is the part of a record that ADD and DEL write.
type Attachment struct {
	Key
	// Name is the pod's or the container's, as the runtime claims it. It is for people, and may be empty.
	Name  string `json:"name,omitempty"`
	Phase Phase  `json:"phase"`
	// Added is when the last ADD ended.
	Added time.Time `json:"added,omitzero"`
	NetNS netns.Ref `json:"-"`

	CNIPath string `json:"cniPath"`
	// Delegate is nil when keybridge is chained, and Result is the delegate's own.
	Delegate *Delegate       `json:"delegate,omitempty"`
	Result   *current.Result `json:"result,omitempty"`
	// FailedReleases counts the DELs that the delegate has failed.
	FailedReleases int `json:"failedReleases,omitempty"`
	// Masquerade holds the subnets that the node translates for this attachment.
	Masquerade []netip.Prefix `json:"masquerade,omitempty"`
}

// Phase says how far an attachment has come.
type Phase string

// The phases.
const (
	Adding    Phase = "adding"
	Ready     Phase = "ready"
	Releasing Phase = "releasing"
)

// Delegate is all that is needed to run the delegate again.
type Delegate struct {
	Type string `json:"type"`
	// IPAM is the type of its IPAM plugin, if it has one.
	IPAM string `json:"ipam,omitempty"`
	// HostRules is set when it keeps firewall rules for the workload on the node.
	HostRules bool                       `json:"hostRules,omitempty"`
	Args      string                     `json:"args,omitempty"`
	Config    map[string]json.RawMessage `json:"config"`
}

// Revision is one version of what a workload has. It changes whole or not at all.
type Revision struct {
	Inputs
	// Tunnel is nil for a workload without one.
	Tunnel *spec.Tunnel
	// Installed stands for the rules that came with the tunnel. It is zero where they are not known.
	Installed Digests
}

// Inputs is what a revision's spec is made from.
type Inputs struct {
	Settings settings.Merged
	// Secret is nil for a workload without one.
	Secret *Secret
}

// Secret says where a revision's secret came from.
type Secret struct {
	store.Ref
	// Version, Folder and Mark are those of the [store.Item].
	Version string `json:"version"`
	Folder  string `json:"folder,omitempty"`
	Mark    string `json:"-"`
	// Lookup is the configuration that finds it.
	Lookup json.RawMessage `json:"lookup"`
}

// Of returns a copy that stands for an item which has been fetched from there.
func (s Secret) Of(item store.Item) *Secret {
	s.Version = item.Version
	s.Folder = item.Folder
	s.Mark = item.Mark
	return &s
}

// Digests let CHECK compare a namespace with what was installed, by whichever release.
type Digests struct {
	KillSwitch string `json:"killSwitch"`
	// Routing has one for IPv4 and one for IPv6.
	Routing [2]string `json:"routing"`
}

// Status holds the observations that cannot be read from the namespace. The program that makes one writes it.
type Status struct {
	// Revoked is set while the secret is gone from its store, or a member may not read it.
	Revoked bool `json:"cut,omitempty"`
	// LinkIndex is the index of the tunnel's link. A new link gets the same, since sockets may be bound to it.
	LinkIndex int `json:"linkIndex,omitempty"`
	// Rotations counts the changes of a private or preshared key.
	Rotations int `json:"rotations,omitempty"`
	// Failovers counts the changes to the next server or address.
	Failovers int `json:"moves,omitempty"`
	// LastFailover is zero before the first.
	LastFailover Failover `json:"lastMove,omitzero"`
	// Blackholed names the servers that were left because the probe failed, the earliest first.
	Blackholed []string `json:"mute,omitempty"`
	// Silent is when a sync last found the tunnel unanswered. It stays set, also across a failover, until the tunnel shakes hands.
	Silent time.Time `json:"silent,omitzero"`
	// Tried holds the server's addresses that have been left since it last answered.
	Tried []netip.Addr `json:"tried,omitempty"`
	// NoStatus says why the status port is not served.
	NoStatus string `json:"noStatus,omitempty"`
	// NoPort says why there is no forwarded port. LeaseEnds is when one lapses, in Unix seconds.
	NoPort    string `json:"noPort,omitempty"`
	LeaseEnds int64  `json:"leaseEnds,omitempty"`
	// NotEnrolled says why the last enrolment of the ticket in use has failed.
	NotEnrolled string `json:"notEnrolled,omitempty"`
}

// Failover tells of one change of server.
type Failover struct {
	At time.Time `json:"at"`
	// From and To each name a server, with its endpoint.
	From string `json:"from"`
	To   string `json:"to"`
	// Why is for people.
	Why string `json:"why"`
}
