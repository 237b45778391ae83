package oci

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/settings"
)

// This file tells doctor and the packages' scripts of the containers that run on this node.

// Running is a container of Docker's, podman's or containerd's.
type Running struct {
	Name string
	// Wrapped is set where its runtime is keybridge-runc.
	Wrapped bool

	pid    int
	bundle *bundle
}

// AllRunning returns them by name.
func AllRunning() (all []Running) {
	for _, m := range shims() {
		b, err := readBundle(m.bundle)
		pid := m.pid()
		if err != nil || !hasStarted(pid) {
			continue
		}
		name := m.name
		if name == "" {
			name = cmp.Or(b.name(), filepath.Base(m.bundle))
		}
		all = append(all, Running{name, filepath.Base(m.runtime) == ownName, pid, b})
	}
	slices.SortFunc(all, func(a, b Running) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

// Check finds a container that runs in clear against its annotation, or has lost its network with the container that it has joined.
func (r Running) Check() error {
	path := containerState{Pid: r.pid}.netns()
	owner, err := tunnelOwner(path)
	if err != nil {
		return fmt.Errorf("%s: %w", r.Name, err)
	}
	if owner == "" && r.bundle.asksForTunnel() && !r.bundle.isKubernetes() && hasStarted(r.pid) {
		return fmt.Errorf("%s has the annotation keybridge/secret and no tunnel, so it runs in clear: "+
			"create it anew, with keybridge-runc as its runtime",
			r.Name)
	}
	joined, _ := r.bundle.netns()
	if owner != "" && joined != "" && isCutOff(path) {
		return fmt.Errorf("%s has joined a container that has stopped or restarted since, and so has no network: "+
			"restart it, or give it a secret of its own in the place of network_mode", r.Name)
	}
	return nil
}

func isCutOff(path string) bool {
	ns, err := netns.Open(path)
	if err != nil {
		return false
	}
	defer ns.Close()
	_, err = findUnderlay(ns)
	return errors.Is(err, errNoInterface)
}

// asksForTunnel goes by the annotation alone.
func (b *bundle) asksForTunnel() bool {
	layer, _ := settings.AnnotationLayer(b.spec.Annotations)
	return layer.Text[settings.Secret] != ""
}

// isKubernetes recognises a pod, which is the CNI plugin's business.
func (b *bundle) isKubernetes() bool { return b.spec.Annotations["io.kubernetes.cri.sandbox-id"] != "" }
