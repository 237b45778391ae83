package state

import "net/netip"

// These types are format 4. What has not changed since an earlier format keeps its type from there.

type record4 struct {
	Format     int         `json:"format"`
	Attachment attachment3 `json:"attachment"`
	Applied    *revision4  `json:"applied,omitempty"`
	Pending    *revision4  `json:"pending,omitempty"`
	Status     status3     `json:"status"`
}

type revision4 struct {
	revision3
	Retained protection4 `json:"retained,omitzero"`
	// BlockingServers names the tickets whose profile blocks other traffic.
	BlockingServers []string `json:"blockingServers,omitempty"`
}

type protection4 struct {
	Protected   []netip.Prefix `json:"protected,omitempty"`
	ProtectsDNS bool           `json:"protectsDNS,omitempty"`
}
