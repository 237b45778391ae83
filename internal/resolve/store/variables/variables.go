// Package variables keeps secrets in Nomad Variables, in the job's own namespace.
package variables

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/nomad"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// Store reads through the orchestrator's agent, with its token.
type Store struct {
	agent *nomad.Agent
	path  string
}

// New reads the store's configuration.
func New(o *strictjson.Object, orchestrator identity.Orchestrator) *Store {
	agent, ok := orchestrator.(*nomad.Agent)
	if !ok {
		o.Invalid("type", "the nomad store takes its address and token from the orchestrator: set orchestrator.type to nomad")
	}
	return &Store{agent, store.ReadPath(o, "keybridge/{secret}")}
}

// Locate returns the Variable's path.
func (s *Store) Locate(ref store.Ref) (string, error) {
	path, err := ref.Expand(s.path, ref.Name)
	if err == nil && !regexp.MustCompile(`^[\w~/-]{1,128}$`).MatchString(path) {
		return "", fault.New(fault.Denied,
			"%q cannot be a Variable's path, which has no dots and at most 128 characters: rename the secret or the job", path)
	}
	return path, err
}

// Fetch reads the Variable. Its version is its modify index.
func (s *Store) Fetch(ctx context.Context, ref store.Ref) (store.Item, error) {
	path, err := s.Locate(ref)
	if err != nil {
		return store.Item{}, err
	}
	var variable struct {
		Items       map[string]string
		ModifyIndex uint64
	}
	needs := fmt.Sprintf("read on the Variable %q in the namespace %q", path, ref.Namespace)
	_, err = s.agent.Get(ctx, "/v1/var/"+path, url.Values{"namespace": {ref.Namespace}}, needs, &variable)
	if errors.Is(err, nomad.ErrNotFound) {
		return store.Item{}, store.Gone("there is no Variable %q in the namespace %q: create it with nomad var put", path, ref.Namespace)
	}
	if err != nil {
		return store.Item{}, err
	}
	item, err := store.NewItem(variable.Items, strconv.FormatUint(variable.ModifyIndex, 10))
	if strings.HasPrefix(path, "nomad/jobs") {
		item.Warnings = []string{"a job can read its Variables under nomad/jobs, and so its key: set another store.path"}
	}
	return item, err
}

// Probe checks the agent. A right to a path shows only when a secret is read.
func (s *Store) Probe(ctx context.Context) error { return s.agent.Probe(ctx) }

// Close has nothing to give up.
func (*Store) Close(context.Context) {}
