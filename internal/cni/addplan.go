package cni

import (
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// addFacts is what an ADD finds in the state folder and the namespace, beside what it wants.
type addFacts struct {
	// phase is that of an earlier ADD's record for this namespace. It is empty without one.
	phase                  state.Phase
	hadTunnel, wantsTunnel bool
	link, tunnel           owner
	// delegates is false when keybridge is chained. sameInterface is set when the earlier ADD
	// asked its delegate for the same, or was chained too.
	delegates, sameInterface bool
	// tunnelNameTaken is set when a link has the name that the tunnel is to get.
	tunnelNameTaken    bool
	ifName, tunnelName string
}

// An interfaceStep is what ADD does about the workload's interface.
type interfaceStep int

const (
	makeInterface interfaceStep = iota
	keepInterface
	// replaceInterface runs the delegate's DEL first.
	replaceInterface
)

type addPlan struct {
	step interfaceStep
	// repeated is set when there is something of an earlier ADD that a failure must not take away.
	repeated bool
}

// planAdd decides what an ADD does. Beside a refusal, it still says whether the ADD is a repeated one.
func planAdd(f addFacts) (addPlan, error) {
	plan := addPlan{repeated: f.tunnel == ours || f.phase == state.Ready}
	switch {
	case f.phase == "" && f.link == absent:
	case f.phase == state.Ready && f.link != absent && f.sameInterface:
		plan.step = keepInterface
	default:
		plan.step = replaceInterface
	}

	ownsTunnel := f.tunnel == ours || f.tunnel == absent && f.hadTunnel
	switch {
	case !f.wantsTunnel && (f.tunnel == ours || f.hadTunnel && f.phase == state.Ready):
		return plan, fault.New(fault.Denied,
			"this attachment has a tunnel, and a repeated ADD without a secret would put its traffic in clear: DEL it first")
	case !f.wantsTunnel:
	case f.tunnel == foreign:
		return plan, firewall.ErrTaken
	case f.tunnelName == f.ifName:
		return plan, fault.New(fault.BadConfig, "tunnel.name and CNI_IFNAME are both %s: change one", f.ifName)
	case f.tunnelNameTaken && !ownsTunnel:
		return plan, fault.New(fault.BadConfig, "the namespace has a link named %s already: set another tunnel.name", f.tunnelName)
	}

	// The delegate would fail, and the DEL that undoes it would take the other's interface away.
	if f.delegates && (f.link == foreign || f.link == unlabelled && f.phase == "") {
		return plan, fault.New(fault.BadArgs, "the namespace has an interface named %s already: use another CNI_IFNAME", f.ifName)
	}
	return plan, nil
}
