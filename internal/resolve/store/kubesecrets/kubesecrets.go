// Package kubesecrets keeps secrets in Kubernetes Secrets, in the pod's own namespace.
package kubesecrets

import (
	"context"
	"errors"

	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// Store reads with the orchestrator's credential.
type Store struct {
	cluster *kubernetes.Cluster
}

// New reads the store's configuration.
func New(o *strictjson.Object, orchestrator identity.Orchestrator) *Store {
	cluster, ok := orchestrator.(*kubernetes.Cluster)
	if !ok {
		o.Invalid("type", "the kubernetes store takes its credential from the orchestrator: set orchestrator.type to kubernetes")
	}
	return &Store{cluster}
}

// Locate returns namespace/name.
func (*Store) Locate(ref store.Ref) (string, error) {
	return ref.Expand("{namespace}/{secret}", ref.Name)
}

// Fetch reads the Secret. Its version is its resourceVersion.
func (s *Store) Fetch(ctx context.Context, ref store.Ref) (store.Item, error) {
	path, err := ref.Expand("/api/v1/namespaces/{namespace}/secrets/{secret}", ref.Name)
	if err != nil {
		return store.Item{}, err
	}
	var object struct {
		Metadata struct{ ResourceVersion string }
		Data     map[string][]byte
	}
	err = s.cluster.Get(ctx, path, "bind the ClusterRole keybridge-secret-reader in the pod's namespace", &object)
	if errors.Is(err, kubernetes.ErrNotFound) {
		return store.Item{}, store.Gone("there is no such Secret in the namespace %q: create it there", ref.Namespace)
	}
	if err != nil {
		return store.Item{}, err
	}
	fields := map[string]string{}
	for name, data := range object.Data {
		fields[name] = string(data)
	}
	return store.NewItem(fields, object.Metadata.ResourceVersion)
}

// Probe checks the API server. A namespace's consent shows only when a secret is read.
func (s *Store) Probe(ctx context.Context) error { return s.cluster.Probe(ctx) }

// Close has nothing to give up.
func (*Store) Close(context.Context) {}
