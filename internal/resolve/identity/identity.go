// Package identity establishes who a workload is. CNI_ARGS is only a claim: the proof comes
// from the orchestrator that the operator has named.
package identity

import (
	"context"
	"os"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

// Claim is what the runtime says about a workload.
type Claim struct {
	ContainerID string
	Args        cniargs.Args
}

// Identity is what the orchestrator vouches for. A part that it does not have is empty.
type Identity struct {
	Namespace string `json:"namespace"`
	Workload  string `json:"workload"`
	Group     string `json:"group,omitempty"`
	Index     string `json:"index,omitempty"`
	Node      string `json:"node,omitempty"`
	// Pod and PodUID are what a Kubernetes token is bound to.
	Pod    string `json:"pod,omitempty"`
	PodUID string `json:"podUID,omitempty"`
}

// Placeholders returns the values for a secret's name.
func (id Identity) Placeholders() placeholder.Values {
	return placeholder.Values{
		placeholder.Namespace: id.Namespace,
		placeholder.Workload:  id.Workload,
		placeholder.Group:     id.Group,
		placeholder.Index:     id.Index,
		placeholder.Node:      id.Node,
	}
}

// Expand fills in a store's path for the secret with that name.
func (id Identity) Expand(path, name string) (string, error) {
	values := id.Placeholders()
	values[placeholder.Secret] = name
	return values.Expand(path)
}

// An Orchestrator turns a claim into an identity, or refuses it.
type Orchestrator interface {
	Identify(ctx context.Context, claim Claim) (Identity, error)
	// Probe checks that the orchestrator answers and accepts this node's credential.
	Probe(ctx context.Context) error
}

// An Annotator is an orchestrator that knows a workload's annotations.
type Annotator interface {
	Annotations(ctx context.Context, claim Claim) (map[string]string, error)
}

// Fixed stands in for an orchestrator where the identity is given, as in a dry run.
type Fixed Identity

// Identify returns the given identity.
func (f Fixed) Identify(context.Context, Claim) (Identity, error) { return Identity(f), nil }

// Probe has nobody to ask.
func (Fixed) Probe(context.Context) error { return nil }

// None is the orchestrator of a node where the caller is the operator.
type None struct{}

// Identify takes the caller's word.
func (None) Identify(_ context.Context, claim Claim) (Identity, error) {
	return Identity{Namespace: "default", Workload: claim.ContainerID, Node: Hostname()}, nil
}

// Hostname is the node's name where no orchestrator gives one. It is in lower case, as the kubelet has it.
func Hostname() string {
	name, _ := os.Hostname() // Then {node} has no value.
	return strings.ToLower(name)
}

// Probe has nobody to ask.
func (None) Probe(context.Context) error { return nil }
