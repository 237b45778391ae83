package state

import (
	"encoding/json"
	"net/netip"
	"time"
)

// These types are format 3, which has been released. Never change them. What has not changed since an earlier format
// keeps its type from there.

type record3 struct {
	Format     int         `json:"format"`
	Attachment attachment3 `json:"attachment"`
	Applied    *revision3  `json:"applied,omitempty"`
	Pending    *revision3  `json:"pending,omitempty"`
	Status     status3     `json:"status"`
}

type attachment3 struct {
	Network     string     `json:"network"`
	ContainerID string     `json:"containerID"`
	IfName      string     `json:"ifname"`
	Name        string     `json:"name,omitempty"`
	Phase       string     `json:"phase"`
	Added       time.Time  `json:"added,omitzero"`
	NetNS       netns2     `json:"namespace"`
	CNIPath     string     `json:"cniPath"`
	Delegate    *delegate1 `json:"delegate,omitempty"`
	// Result is in the form that the CNI specification gives it.
	Result         json.RawMessage `json:"result,omitempty"`
	FailedReleases int             `json:"failedReleases,omitempty"`
	Masquerade     []netip.Prefix  `json:"masquerade,omitempty"`
}

type revision3 struct {
	Settings   []setting1 `json:"settings,omitempty"`
	Secret     *secret2   `json:"secret,omitempty"`
	SecretMark string     `json:"secretMark,omitempty"`
	Tunnel     *tunnel3   `json:"tunnel,omitempty"`
	Installed  digests2   `json:"installed,omitzero"`
}

type tunnel3 struct {
	Spec    spec3    `json:"spec"`
	Choices choices3 `json:"choices"`
}

type spec3 struct {
	spec2
	// Failover is in nanoseconds.
	Failover            int64  `json:"failover,omitempty"`
	ShutsDockerResolver bool   `json:"shutsDockerResolver,omitempty"`
	Omitted             int    `json:"omitted,omitempty"`
	IsFiltered          bool   `json:"isFiltered,omitempty"`
	Order               string `json:"order,omitempty"`
}

type move3 struct {
	At   time.Time `json:"at"`
	From string    `json:"from"`
	To   string    `json:"to"`
	Why  string    `json:"why"`
}

type choices3 struct {
	Engine    string                    `json:"engine"`
	Server    string                    `json:"server"`
	Endpoints map[string]netip.AddrPort `json:"endpoints,omitempty"`
	MTU       int                       `json:"mtu,omitempty"`
	ProbedMTU int                       `json:"probedMTU,omitempty"`
	PathMTU   int                       `json:"pathMTU,omitempty"`
	Forwarded mapping2                  `json:"forwarded,omitzero"`
}

type status3 struct {
	Cut         bool         `json:"cut,omitempty"`
	Rotations   int          `json:"rotations,omitempty"`
	Moves       int          `json:"moves,omitempty"`
	Silent      time.Time    `json:"silent,omitzero"`
	Tried       []netip.Addr `json:"tried,omitempty"`
	Mute        []string     `json:"mute,omitempty"`
	LastMove    move3        `json:"lastMove,omitzero"`
	NoStatus    string       `json:"noStatus,omitempty"`
	NoPort      string       `json:"noPort,omitempty"`
	LeaseEnds   int64        `json:"leaseEnds,omitempty"`
	NotEnrolled string       `json:"notEnrolled,omitempty"`
}

func (r record3) migrate() record4 {
	return record4{Format: 4, Attachment: r.Attachment, Applied: r.Applied.migrate(), Pending: r.Pending.migrate(), Status: r.Status}
}

func (r *revision3) migrate() *revision4 {
	if r == nil {
		return nil
	}
	return &revision4{revision3: *r}
}
