package state

import (
	"cmp"
	"net/netip"

	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// record2 is format 2. It has the attachment and most of the status at its top level, and one secret for both tunnels.
type record2 struct {
	storedAttachment
	Status
	Settings  settings.Merged `json:"settings"`
	Secret    *Secret         `json:"secret"`
	Applied   *tunnel2        `json:"applied"`
	Pending   *tunnel2        `json:"pending"`
	Installed Digests         `json:"installed"`
	// Findings has the rest of the status.
	Findings Status `json:"findings"`
}

type tunnel2 struct {
	Spec    storedSpec `json:"spec"`
	Choices choices2   `json:"choices"`
}

type choices2 struct {
	spec.Choices
	Tried []netip.Addr `json:"tried"`
}

// migrate gives both revisions the record's one secret and settings. A probe that fails was saved as a silence too,
// and the agent finds it again at its start.
func (r record2) migrate() storedRecord {
	out := storedRecord{Format: Format, Attachment: r.storedAttachment}
	out.Status = Status{
		Revoked: r.Revoked, Rotations: r.Rotations, Failovers: r.Failovers, Silent: r.Silent,
		Tried:    cmp.Or(r.Applied, r.Pending, new(tunnel2)).Choices.Tried,
		NoStatus: r.Findings.NoStatus, NotEnrolled: r.Findings.NotEnrolled,
		NoPort: r.Findings.NoPort, LeaseEnds: r.Findings.LeaseEnds,
	}
	plain := r.Applied == nil && r.Pending == nil
	if r.Pending != nil || plain && r.Phase == Adding {
		out.Pending = &storedRevision{Settings: r.Settings, Secret: r.Secret, Tunnel: r.Pending.migrate()}
	}
	if r.Applied != nil || out.Pending == nil {
		out.Applied = &storedRevision{Settings: r.Settings, Secret: r.Secret, Tunnel: r.Applied.migrate(), Installed: r.Installed}
	}
	// Format 2 kept a first tunnel for a running workload as pending alone. Going back would put that in clear.
	if out.Applied == nil && r.Phase == Ready {
		out.Applied = out.Pending
	}
	return out
}

func (t *tunnel2) migrate() *storedTunnel {
	if t == nil {
		return nil
	}
	return &storedTunnel{t.Spec, t.Choices.Choices}
}
