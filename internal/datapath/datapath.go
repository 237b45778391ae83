// Package datapath holds what the packages below it share. They are the only ones that change a
// namespace or the node, and they know nothing of CNI, stores or records.
//
// Each first compares what is there with what is wanted, and then applies the differences. So one
// piece of code serves ADD, CHECK and sync, and what is already right is never touched.
package datapath

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// Mark is on what goes around the tunnel: its own datagrams, and the forwarder's queries for a zone.
	// It spells "kb", and ends at the namespace's border.
	Mark = 0x6b62
	// ForwardedMark is on the forwarder's queries through the tunnel.
	ForwardedMark = Mark + 1
	// GatewayMark is the bit without which a gateway routes nothing from its link.
	GatewayMark = 0x40
	// RouteBits of that mark say by which tunnel or which of the machine's rules a gateway's packet is to leave, or are zero.
	RouteBits = 0x3f
	// GatewayLabel starts the alias of a gateway's link.
	GatewayLabel = "keybridge gateway "
	// ExitPrefix starts the names of a gateway's links to those tunnels.
	ExitPrefix = "kbv"
	// ForwarderPort is where the forwarder listens on loopback. RFC 4727 sets it aside for experiments.
	ForwarderPort = 1021
	// OwnerPrefix starts the label on each link and table that belongs to an attachment.
	OwnerPrefix = "keybridge-"
	// MemberPrefix starts the name of the hub's end of each member's link.
	MemberPrefix = "member"
	// MemberTable is the routing table in which a hub has its members' addresses.
	MemberTable = Mark + 2
	// GuardPort is where a member can ask its hub whether the server is heard. It is the discard port.
	GuardPort = 9
)

// MemberMAC is on both ends of every member's link, and tells that link from other veths.
var MemberMAC = net.HardwareAddr{2, 0x6b, 0x62, 0, 0, 1}

// Part names a piece of an attachment in reports.
type Part string

// The parts.
const (
	PartMasquerade   Part = "masquerade"
	PartKillSwitch   Part = "kill switch"
	PartFrameFilter  Part = "frame filter"
	PartLink         Part = "link"
	PartLinkSettings Part = "link settings"
	PartHubLink      Part = "link to the hub"
	PartAddresses    Part = "addresses"
	PartRoutes       Part = "routes"
	PartRules        Part = "rules"
	PartForwarding   Part = "forwarding"
	PartForwarder    Part = "forwarder"
	PartSocket       Part = "socket"
	PartKey          Part = "private key"
	PartPeers        Part = "peers"
	PartPreshared    Part = "peers and preshared keys"
)

// Difference is one way in which a namespace departs from what is wanted.
type Difference struct {
	Part  Part
	Apply func() error
}

// Differences is the outcome of a comparison.
type Differences []Difference

// Add appends one that apply removes.
func (d *Differences) Add(part Part, apply func() error) { *d = append(*d, Difference{part, apply}) }

// Converge makes each comparison and removes its differences before the next. It returns the parts that it changed.
func Converge(comparisons ...func() (Differences, error)) (changed []Part, err error) {
	for _, compare := range comparisons {
		differences, err := compare()
		if err != nil {
			return changed, err
		}
		parts, err := Apply(differences)
		changed = append(changed, parts...)
		if err != nil {
			return changed, err
		}
	}
	return changed, nil
}

// Apply removes differences in order, and returns the parts that it changed.
func Apply(differences []Difference) (parts []Part, err error) {
	for _, d := range differences {
		if err := d.Apply(); err != nil {
			return parts, fmt.Errorf("cannot set the tunnel's %s: %w", d.Part, err)
		}
		if !slices.Contains(parts, d.Part) {
			parts = append(parts, d.Part)
		}
	}
	return parts, nil
}

// Verify turns the outcome of a comparison into an error.
func Verify(differences []Difference, err error) error {
	if err == nil && len(differences) > 0 {
		return fmt.Errorf("the tunnel's %s differ from what was set", differences[0].Part)
	}
	return err
}

// Ignore drops an error that means that the work has been done already.
func Ignore(err error, harmless unix.Errno) error {
	if errors.Is(err, harmless) {
		return nil
	}
	return err
}

// Digest stands for a list of rules in a record, so its form must not change.
func Digest(rules []string) string {
	sum := sha256.Sum256([]byte(strings.Join(rules, "\n")))
	return hex.EncodeToString(sum[:12])
}
