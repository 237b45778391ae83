// Package admission lets a bridge of keybridge's own past the node's firewall. It has to ask the firewall's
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

// Compare returns what a bridge lacks.
func Compare(ctx context.Context, bridge string) (differences []datapath.Difference) {
	ctx = context.WithoutCancel(ctx)
	for _, rule := range missingRules(ctx, bridge) {
		differences = append(differences, datapath.Difference{
			Part: partIptables, Apply: func() error { return changeRule(ctx, "--insert", rule) },
		})
	}
	// A zone that the operator has chosen stands.
	zone, err := callZone(ctx, "getZoneOfInterface", bridge)
	if err == nil && zone == "" {
		differences = append(differences, datapath.Difference{Part: partFirewalld, Apply: func() error {
			_, err := callZone(ctx, "changeZoneOfInterface", trustedZone, bridge) // This also succeeds if it is there already.
			return err
		}})
	}
	return differences
}

// Withdraw removes what has been added for a bridge.
func Withdraw(ctx context.Context, bridge string) error {
	var problems []error
	for _, rule := range presentRules(ctx, bridge) {
		problems = append(problems, changeRule(ctx, "--delete", rule))
	}
	if zone, _ := callZone(ctx, "getZoneOfInterface", bridge); zone == trustedZone {
		_, err := callZone(ctx, "removeInterface", trustedZone, bridge)
		problems = append(problems, err)
	}
	return errors.Join(problems...)
}
