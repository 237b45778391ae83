package oci

import (
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// This file is for podman's pods. The namespace belongs to the infra container, which gets none of its members' annotations.
// So the first member with a secret brings the tunnel up, in the infra container's name, and it lasts as long as the pod.

// sandboxID is the id of a member's infra container.
func (b *bundle) sandboxID() string {
	if !b.isPodmans() {
		return ""
	}
	return b.spec.Annotations["io.kubernetes.cri-o.SandboxID"]
}

// isInfra recognises a container that only holds a pod's namespaces, and so may start before the tunnel.
// An image can choose the command, but not the name.
func (b *bundle) isInfra() bool {
	args := b.spec.Process.Args
	pauses := slices.Equal(args, []string{"/catatonit", "-P"}) || slices.Equal(args, []string{"/pause"})
	return pauses && b.isPodmans() && strings.HasSuffix(b.name(), "infra")
}

// infra returns the state of a member's infra container, if that has the same network namespace.
func (b *bundle) infra(member containerState) (infra containerState, ok bool) {
	id := b.sandboxID()
	if id == "" {
		return infra, false
	}
	for _, m := range shims() {
		if m.id != id {
			continue
		}
		infra = containerState{ID: id, Bundle: m.bundle, Pid: m.pid()}
		its, _ := os.Stat(infra.netns())
		own, _ := os.Stat(member.netns())
		return infra, os.SameFile(its, own)
	}
	return infra, false
}

// isInUse reports whether a program runs in a namespace, beside the first process of the container that holds it.
func isInUse(ns *netns.NS, holder containerState) bool {
	return slices.ContainsFunc(ns.Processes(), func(pid int) bool { return pid != holder.Pid && hasStarted(pid) })
}

// hasStarted is false for a container's first process while that is still the runtime's, and for one that has ended.
func hasStarted(pid int) bool {
	const forkedWithoutExec = 0x40
	p, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	stat, err := p.Stat()
	return err == nil && stat.Flags&forkedWithoutExec == 0
}
