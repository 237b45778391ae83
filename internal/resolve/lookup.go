package resolve

import (
	"bytes"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/nomad"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/resolve/store/file"
	"github.com/keybridge-cni/keybridge/internal/resolve/store/kubesecrets"
	"github.com/keybridge-cni/keybridge/internal/resolve/store/variables"
	"github.com/keybridge-cni/keybridge/internal/resolve/store/vault"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

const (
	defaultTimeout = 10 * time.Second
	maxTimeout     = 10 * time.Minute
)

var orchestrators = map[string]func(o *strictjson.Object) identity.Orchestrator{
	"none":       func(*strictjson.Object) identity.Orchestrator { return identity.None{} },
	"nomad":      func(o *strictjson.Object) identity.Orchestrator { return nomad.New(o) },
	"kubernetes": func(o *strictjson.Object) identity.Orchestrator { return kubernetes.New(o) },
}

var stores = map[string]func(o *strictjson.Object, l *Lookup) store.Store{
	"file":       func(o *strictjson.Object, l *Lookup) store.Store { return file.New(o, l.Field, l.PassSecrets...) },
	"nomad":      func(o *strictjson.Object, l *Lookup) store.Store { return variables.New(o, l.Orchestrator) },
	"vault":      func(o *strictjson.Object, l *Lookup) store.Store { return vault.New(o, l.Orchestrator) },
	"kubernetes": func(o *strictjson.Object, l *Lookup) store.Store { return kubesecrets.New(o, l.Orchestrator) },
}

// Lookup is the part of the configuration that finds a workload's secret.
type Lookup struct {
	// OrchestratorType is empty when the operator named none, not even "none".
	OrchestratorType string
	Orchestrator     identity.Orchestrator
	StoreType        string
	Store            store.Store
	// Field holds the WireGuard file.
	Field string
	// PassSecrets names the fields that the delegate gets. [Lookup.Raw] lacks them, since only ADD and DEL run that.
	PassSecrets []string
	Gateways    Gateways
	// NodeTicket is the path of the ticket for the workloads that name a profile, or empty. Only their Raw has it.
	NodeTicket string
	// Timeout is one deadline for all look-ups of a call.
	Timeout time.Duration
	// Raw is what [ParseLookup] needs to make this Lookup again.
	Raw json.RawMessage
}

// ParseLookup reads [Lookup.Raw].
func ParseLookup(raw json.RawMessage) (Lookup, error) {
	o := strictjson.ParseStored(raw)
	lookup := ReadLookup(o)
	if lookup.NodeTicket != "" {
		lookup = lookup.forProfiles()
	}
	return lookup, o.Err()
}

// lastParsed has the latest lookup that [Missing] has seen, since most of a node's attachments have the same.
var lastParsed atomic.Pointer[Lookup]

// Missing says why the secret of a [Lookup.Raw] is not in the file store. It asks no other store, and does not wait long for a hung mount.
func Missing(raw json.RawMessage, ref store.Ref) error {
	const timeout = 2 * time.Second
	lookup := lastParsed.Load()
	if lookup == nil || !bytes.Equal(lookup.Raw, raw) {
		parsed, _ := ParseLookup(raw) // A sync reports it.
		lookup = &parsed
		lastParsed.Store(lookup)
	}
	files, isLocal := lookup.Store.(*file.Store)
	if !isLocal {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return files.Missing(ctx, ref)
}

// Fetch reads one secret within the timeout, and gives up the login.
func (l *Lookup) Fetch(ctx context.Context, ref store.Ref) (store.Item, error) {
	ctx, cancel := context.WithTimeout(ctx, l.Timeout)
	defer cancel()
	defer l.Store.Close(ctx)
	return l.Store.Fetch(ctx, ref)
}

// Orchestrated reports whether anybody but the caller vouches for workloads.
func (l *Lookup) Orchestrated() bool { return l.OrchestratorType != "" && l.OrchestratorType != "none" }

// ReadLookup reads the keys orchestrator, store, gateways, nodeTicket, passSecrets and timeout.
func ReadLookup(o *strictjson.Object) Lookup {
	l := Lookup{Orchestrator: identity.None{}, Timeout: defaultTimeout, Gateways: readGateways(o), PassSecrets: o.Strings("passSecrets")}
	l.NodeTicket = o.Path("nodeTicket", "")
	timeout, err := time.ParseDuration(o.String("timeout", defaultTimeout.String()))
	if err != nil || timeout <= 0 || timeout > maxTimeout {
		o.Invalid("timeout", `must be a duration with a unit, such as "10s", above zero and at most 10m`)
	} else {
		l.Timeout = timeout
	}

	if o.Has("orchestrator") {
		section := o.Object("orchestrator")
		section.Require("type")
		l.OrchestratorType = section.OneOf("type", "", slices.Sorted(maps.Keys(orchestrators))...)
		if read, ok := orchestrators[l.OrchestratorType]; ok {
			l.Orchestrator = read(section)
			section.RefuseUnknown()
		}
	}

	section := o.Object("store")
	l.Field = section.String("field", "wireguard")
	l.StoreType = section.OneOf("type", "file", slices.Sorted(maps.Keys(stores))...)
	if read, ok := stores[l.StoreType]; ok {
		l.Store = read(section, &l)
		section.RefuseUnknown()
	}

	l.Raw, _ = json.Marshal(map[string]json.RawMessage{
		"orchestrator": o.Raw("orchestrator"), "store": o.Raw("store"), "timeout": o.Raw("timeout"), "gateways": o.Raw("gateways"),
	})
	return l
}
