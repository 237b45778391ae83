// Package admission lets a link of keybridge's own past the node's firewall. It has to ask the firewall's
// owner, since an accept in one nftables table does not overrule a drop in another.
package admission

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

// timeout leaves firewalld the time to finish a reload.
const timeout = time.Minute

// The parts.
const (
	partIptables  datapath.Part = "admission to iptables"
	partFirewalld datapath.Part = "admission to firewalld"
)

// A Link is a bridge of run's or up's, or a hub's uplink.
type Link struct {
	Name    string
	HasIPv6 bool
}

func (l Link) programs() []string {
	if l.HasIPv6 {
		return []string{"iptables", "ip6tables"}
	}
	return []string{"iptables"}
}

// Compare returns what the link lacks.
func (l Link) Compare(ctx context.Context) (differences []datapath.Difference) {
	ctx = context.WithoutCancel(ctx)
	for _, program := range l.programs() {
		for _, rule := range missingRules(ctx, program, l.Name) {
			differences = append(differences, datapath.Difference{
				Part: partIptables, Apply: func() error { return changeRule(ctx, program, "--insert", rule) },
			})
		}
	}
	// A zone that the operator has chosen stands.
	zone, err := callZone(ctx, "getZoneOfInterface", l.Name)
	if err == nil && zone == "" {
		differences = append(differences, datapath.Difference{Part: partFirewalld, Apply: func() error {
			_, err := callZone(ctx, "changeZoneOfInterface", trustedZone, l.Name) // This also succeeds if it is there already.
			return err
		}})
	}
	return differences
}

// Withdraw removes what has been added for the link.
func (l Link) Withdraw(ctx context.Context) error {
	var problems []error
	for _, program := range l.programs() {
		for _, rule := range presentRules(ctx, program, l.Name) {
			problems = append(problems, changeRule(ctx, program, "--delete", rule))
		}
	}
	if zone, _ := callZone(ctx, "getZoneOfInterface", l.Name); zone == trustedZone {
		_, err := callZone(ctx, "removeInterface", trustedZone, l.Name)
		problems = append(problems, err)
	}
	return errors.Join(problems...)
}
