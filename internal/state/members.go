package state

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

const (
	// HubNetwork has the hubs. CNI allows no network a name like it.
	HubNetwork = "_hub"
	// Linger is how long a member that has left still counts, so that its restart keeps the session and the forwarded port.
	Linger = time.Minute

	membersFile, hubNamespaceFile = "members.json", "netns"
)

// HubKey names the attachment of a hub.
func HubKey(name string) Key { return Key{HubNetwork, name, "eth0"} }

// IsHub reports whether the attachment is a hub.
func (k Key) IsHub() bool { return k.Network == HubNetwork }

// HubNamespace is where the namespace of the hub with that name is mounted.
func (d Dir) HubNamespace(name string) string {
	return filepath.Join(d.Path(HubKey(name)), hubNamespaceFile)
}

// Hub returns the key of a member's hub.
func (r *Record) Hub() (_ Key, isMember bool) {
	t := r.Tunnel()
	if t == nil || !t.Spec.IsMember() {
		return Key{}, false
	}
	return HubKey(t.Spec.Member.Hub), true
}

// Carrier returns the record that has a workload's WireGuard tunnel: that of a member's hub, and otherwise its own.
// A member whose hub has none also gets its own.
func (d Dir) Carrier(r *Record) *Record {
	key, isMember := r.Hub()
	if !isMember {
		return r
	}
	hub, _ := d.Load(key) // The hub's own report says what is wrong with it.
	if hub == nil || hub.Tunnel() == nil {
		return r
	}
	return hub
}

// Members is the list in a hub's folder. It is no part of the record, since it changes far more often than the hub's tunnel.
type Members struct {
	// All is in the order of their joining.
	All []Membership `json:"members"`
	// LastNumber is the one that was given out last. Numbers go round, so that a new member gets nothing of an old one's flows.
	LastNumber int `json:"lastNumber"`
}

// A Membership is one workload's entry in that list.
type Membership struct {
	Key
	Number int `json:"number"`
	// Settings has those of the member's that concern the hub.
	Settings map[settings.Name]string `json:"settings,omitempty"`
	// Left is zero until its DEL.
	Left time.Time `json:"left,omitzero"`
}

// HubSettings are those that a member passes to its hub.
var HubSettings = []settings.Name{
	settings.Servers, settings.Order, settings.Failover, settings.Probe, settings.MTU, settings.Forward, settings.Inbound,
}

// Members reads a hub's list, which needs no lock. Those that have left more than [Linger] ago are not in it.
// A list that is missing or damaged is empty, so its hub goes, and its members are left behind their kill switches.
func (d Dir) Members(hub Key) (m Members, err error) {
	data, err := os.ReadFile(filepath.Join(d.Path(hub), membersFile))
	if err != nil && !absent(err) {
		return m, err
	}
	if json.Unmarshal(data, &m) != nil {
		return Members{}, nil
	}
	m.All = slices.DeleteFunc(m.All, func(one Membership) bool { return one.HasLeft() && time.Since(one.Left).Abs() >= Linger })
	return m, nil
}

// SaveMembers replaces a hub's list in one step.
func (e *Entry) SaveMembers(m Members) error {
	data, _ := json.Marshal(m) // It always has a JSON form.
	return replaceFile(filepath.Join(e.Path, membersFile), data)
}

// HasLeft reports whether the member has had its DEL.
func (m Membership) HasLeft() bool { return !m.Left.IsZero() }

// Values parses the member's settings.
func (m Membership) Values() settings.Values {
	values, _ := mergedOf(m.Settings).Values() // Its ADD has parsed them.
	return values
}

// Present returns the members that have not left.
func (m Members) Present() []Membership {
	return slices.DeleteFunc(slices.Clone(m.All), Membership.HasLeft)
}

// Index returns where an attachment stands in All, or -1.
func (m Members) Index(key Key) int {
	return slices.IndexFunc(m.All, func(one Membership) bool { return one.Key == key })
}

// Settings returns the hub's. It takes each from the newest member that gives it, and the inbound ports from all that are present.
func (m Members) Settings() settings.Merged {
	given := map[settings.Name]string{}
	for _, member := range m.All {
		for name, value := range member.Settings {
			switch {
			case name != settings.Inbound:
				given[name] = value
			case member.HasLeft():
			case given[name] == "":
				given[name] = value
			default:
				given[name] += "," + value
			}
		}
	}
	return mergedOf(given)
}

func mergedOf(given map[settings.Name]string) settings.Merged {
	return settings.Merge([]settings.Layer{{Source: settings.FromMember, Text: given}})
}

// Deliveries says which member gets which of the hub's ports.
func (m Members) Deliveries() (hub spec.Hub) {
	for _, member := range m.Present() {
		if member.Settings[settings.Inbound] != "" {
			hub.Inbound = append(hub.Inbound, spec.Delivery{Member: member.Number, Ports: member.Values().Inbound})
		}
		if member.Settings[settings.Forward] != "" {
			hub.Forward = member.Number
		}
	}
	return hub
}
