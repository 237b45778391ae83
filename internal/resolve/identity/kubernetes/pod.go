package kubernetes

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
)

const (
	readPodsCure = "apply the ClusterRole keybridge-node with its binding"
	// mirrorAnnotation holds the UID by which the kubelet knows a static pod.
	mirrorAnnotation = "kubernetes.io/config.mirror"
)

type pod struct {
	Metadata struct {
		Name, Namespace, UID string
		Annotations          map[string]string
		OwnerReferences      []struct{ Kind, Name string }
	}
	Spec   struct{ NodeName, ServiceAccountName string }
	Status struct{ Phase string }
}

// Annotations serves runtimes that send none, such as Multus.
func (c *Cluster) Annotations(ctx context.Context, claim identity.Claim) (map[string]string, error) {
	// cri-dockerd sends no UID. That is enough for a pod that asks for nothing, and Identify refuses the others.
	if uid, _ := claim.Args.Get("K8S_POD_UID"); uid == "" {
		p, err := c.find(ctx, claim)
		if err != nil {
			return nil, err
		}
		return p.Metadata.Annotations, nil
	}
	p, err := c.verify(ctx, claim)
	if err != nil {
		return nil, err
	}
	c.pod = p
	return p.Metadata.Annotations, nil
}

// Identify accepts a pod that has the claimed UID and is on this node.
func (c *Cluster) Identify(ctx context.Context, claim identity.Claim) (_ identity.Identity, err error) {
	p := c.pod
	uid, _ := claim.Args.Get("K8S_POD_UID")
	if p == nil || p.Metadata.UID != uid {
		p, err = c.verify(ctx, claim)
		if err != nil {
			return identity.Identity{}, err
		}
	}
	id := identity.Identity{
		Namespace: p.Metadata.Namespace, Workload: p.Spec.ServiceAccountName, Pod: p.Metadata.Name, PodUID: p.Metadata.UID,
		Node: p.Spec.NodeName,
	}
	for _, owner := range p.Metadata.OwnerReferences {
		id.Index = cmp.Or(id.Index, Index(id.Pod, p.Metadata.Annotations, owner.Kind, owner.Name))
	}
	return id, nil
}

// Index returns a pod's ordinal if the owner is its StatefulSet, its completion index if it is its
// Indexed Job, and otherwise nothing.
func Index(podName string, annotations map[string]string, ownerKind, ownerName string) string {
	index, isMember := strings.CutPrefix(podName, ownerName+"-")
	if ownerKind == "Job" {
		index = annotations["batch.kubernetes.io/job-completion-index"]
	} else if !isMember || ownerKind != "StatefulSet" {
		return ""
	}
	if _, err := strconv.ParseUint(index, 10, 32); err != nil {
		return ""
	}
	return index
}

func (c *Cluster) find(ctx context.Context, claim identity.Claim) (*pod, error) {
	namespace, _ := claim.Args.Get("K8S_POD_NAMESPACE")
	name, _ := claim.Args.Get("K8S_POD_NAME")
	if !placeholder.IsName(namespace) || !placeholder.IsName(name) {
		return nil, fault.New(fault.Denied,
			"CNI_ARGS does not name a pod by K8S_POD_NAMESPACE and K8S_POD_NAME: this network is for Kubernetes' pods")
	}
	p := new(pod)
	err := remote.Await(ctx, ErrNotFound, func() error {
		return c.Get(ctx, "/api/v1/namespaces/"+namespace+"/pods/"+name, readPodsCure, p)
	})
	if errors.Is(err, ErrNotFound) {
		return nil, fault.New(fault.Denied,
			"the API server does not know the pod %s/%s: it has been deleted, or the kubeconfig is another cluster's", namespace, name)
	}
	return p, err
}

func (c *Cluster) verify(ctx context.Context, claim identity.Claim) (*pod, error) {
	uid, _ := claim.Args.Get("K8S_POD_UID")
	if uid == "" {
		return nil, fault.New(fault.Denied, "CNI_ARGS has no K8S_POD_UID, so the pod could be mistaken for another of the same name: "+
			"use a runtime that sends it, such as containerd or CRI-O")
	}
	p, err := c.find(ctx, claim)
	switch {
	case err != nil:
		return nil, err
	case uid != p.Metadata.UID && uid != p.Metadata.Annotations[mirrorAnnotation]:
		return nil, fault.New(fault.Denied, "the pod %s/%s has another UID now: this sandbox is for one that has been replaced",
			p.Metadata.Namespace, p.Metadata.Name)
	case p.Spec.NodeName != c.nodeName:
		return nil, fault.New(fault.Denied, "the pod is on the node %q, and this is %q: check orchestrator.nodeName",
			p.Spec.NodeName, c.nodeName)
	case p.Status.Phase == "Succeeded" || p.Status.Phase == "Failed":
		return nil, fault.New(fault.Denied, "the pod has ended, and gets no secret")
	}
	return p, nil
}
