package resolve

import (
	"context"
	"encoding/json"
	"errors"
	"path/filepath"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/resolve/store/file"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// This file is for a workload that names a gateway's profile and has no secret. The node enrols it with its own ticket.

// forProfiles returns the lookup whose store has the node's ticket for every profile. Its Raw makes it again.
func (l Lookup) forProfiles() Lookup {
	l.StoreType = "file"
	l.Store = nodeTickets{file.Only(filepath.Clean(l.NodeTicket), l.Field)}
	l.Gateways = nil
	var sections map[string]json.RawMessage
	_ = json.Unmarshal(l.Raw, &sections) // ReadLookup has made it.
	path, _ := json.Marshal(l.NodeTicket)
	l.Raw, _ = json.Marshal(map[string]json.RawMessage{
		"orchestrator": sections["orchestrator"], "timeout": sections["timeout"], "nodeTicket": path,
	})
	return l
}

// useNodeTicket has the workload's further steps go to the node's ticket, and not to the network's store.
func (w *Workload) useNodeTicket() error {
	if w.policy.NodeTicket == "" {
		return fault.New(fault.Denied,
			"the workload names a gateway's profile, but this network has no nodeTicket: have the operator add one, or name a secret")
	}
	policy := *w.policy
	policy.Lookup = policy.forProfiles()
	w.policy = &policy
	return nil
}

// Lookup returns what finds the workload's secret, once that is located.
func (w *Workload) Lookup() *Lookup { return &w.policy.Lookup }

// ProbeNodeTicket asks the gateway of each of the node's tickets whether it takes that. It makes no lease.
func (l Lookup) ProbeNodeTicket(ctx context.Context) error {
	own := l.forProfiles()
	item, err := own.Store.Fetch(ctx, store.Ref{})
	if err != nil {
		return err
	}
	files, _, err := findFiles(item, l.Field, nil)
	for _, f := range files {
		text, _ := item.Secret.Field(f.name)
		ticket, problem := wgconf.ParseTicket([]byte(text.Reveal()))
		if problem == nil {
			problem = enrol.CheckTicket(ctx, *ticket)
		}
		err = errors.Join(err, problem)
	}
	return err
}

// nodeTickets is the store of the node's ticket, or of its folder of them.
type nodeTickets struct{ *file.Store }

// Fetch never says that the ticket is gone, since that would cut all of the node's workloads after one slip.
func (s nodeTickets) Fetch(ctx context.Context, ref store.Ref) (store.Item, error) {
	item, err := s.Store.Fetch(ctx, ref)
	if errors.Is(err, store.ErrGone) {
		path, _ := s.Locate(ref) // It has no placeholders.
		return item, fault.New(fault.Missing,
			"the node's ticket %s is missing: put there what keybridge-gateway ticket --cluster prints", path)
	}
	item.Profile, _ = placeholder.ProfileOf(ref.Name)
	return item, err
}
