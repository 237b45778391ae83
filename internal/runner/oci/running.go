package oci

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// This file lists the containers that run on this node, for doctor and the packages' scripts.

// Running is a container of Docker's, podman's or containerd's.
type Running struct {
	Name string
	// Runtime is the path or the name of the program that its engine calls.
	Runtime string
	// Pid is that of its first process.
	Pid int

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
		all = append(all, Running{name, m.runtime, pid, b})
	}
	slices.SortFunc(all, func(a, b Running) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

// IsPodmans reports whether podman has started it.
func (r Running) IsPodmans() bool { return r.bundle.isPodmans() }

// HasTunnel reports whether it has a tunnel, or has joined one.
func (r Running) HasTunnel() bool { return hasTunnel(containerState{Pid: r.Pid}.netns()) }

// TunnelOwner returns the label of the attachment whose tunnel it is in, or nothing.
func (r Running) TunnelOwner() string {
	owner, _ := tunnelOwner(containerState{Pid: r.Pid}.netns()) // It may have ended.
	return owner
}

// CheckNetAdmin is for one in a tunnel. It finds what another runtime has let through, or an earlier runtime.json.
func (r Running) CheckNetAdmin() error { return readPolicy().checkNetAdmin(r.bundle) }

// Check finds a container that runs in clear against its annotation, or has lost its network with the container that it has joined.
func (r Running) Check() error {
	path := containerState{Pid: r.Pid}.netns()
	owner, err := tunnelOwner(path)
	if err != nil {
		return fmt.Errorf("%s: %w", r.Name, err)
	}
	isAnnotated := AsksForTunnel(r.bundle.spec.Annotations, nil)
	if owner == "" && isAnnotated && !r.bundle.isKubernetes() && hasStarted(r.Pid) {
		return fmt.Errorf("%s has an annotation of keybridge's and no tunnel, so it runs in clear: "+
			"make it anew, with keybridge-runc as its runtime",
			r.Name)
	}
	joined, _ := r.bundle.netns()
	if owner != "" && joined != "" && lacksInterface(path) {
		return fmt.Errorf("%s has joined a container that has stopped or restarted since, and so has no network: "+
			"restart it, or give it a secret of its own in the place of network_mode", r.Name)
	}
	return nil
}

func lacksInterface(path string) bool {
	ns, err := netns.Open(path)
	if err != nil {
		return false
	}
	defer ns.Close()
	_, err = findUnderlay(ns)
	return errors.Is(err, errNoInterface)
}

// isKubernetes recognises a pod, which is the CNI plugin's business.
func (b *bundle) isKubernetes() bool { return b.spec.Annotations["io.kubernetes.cri.sandbox-id"] != "" }
