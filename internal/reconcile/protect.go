package reconcile

import (
	"reflect"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
)

// protect installs the kill switch for the time of the change.
func (t *transition) protect() error {
	if t.to == nil {
		return nil
	}
	if digest := t.Record.Installed.KillSwitch; !t.dirty && t.killSwitch.IsInstalled(digest) {
		t.installed = digest
		return nil
	}
	policy := firewall.PolicyOf(t.to)
	if t.from != nil {
		policy = policy.Replacing(firewall.PolicyOf(t.from))
	}
	return t.install(policy)
}

func (t *transition) install(policy firewall.Policy) error {
	if t.installed != "" && t.installed == t.digestOf(policy) {
		return nil
	}
	digest, changed, err := t.killSwitch.Install(t.Record.Owner(), policy)
	if t.installed, t.policy = digest, &policy; changed {
		t.note(datapath.PartKillSwitch)
	}
	return err
}

// digestOf builds the rules only for another policy than the one that is installed.
func (t *transition) digestOf(policy firewall.Policy) string {
	if t.installed != "" && reflect.DeepEqual(t.policy, &policy) {
		return t.installed
	}
	return firewall.Digest(t.Record.Owner(), policy)
}
