package report

import (
	"fmt"

	"github.com/keybridge-cni/keybridge/internal/kube"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
)

// A snapshot is a tunnel as it is at one moment.
type snapshot struct {
	reconcile.Condition
	failovers int
	sharesKey bool
	// trace is made once in each outage.
	trace reconcile.Trace
}

// problem is the zero Event for a tunnel that works.
func (s snapshot) problem() kube.Event {
	switch {
	case s.Revoked:
		return kube.Event{
			Warning: true, Reason: "TunnelCut",
			Message: "The tunnel's secret has been deleted, or the pod may no longer read it. " +
				"Its traffic is stopped until the secret is back.",
		}
	case s.Dead:
		return kube.Event{
			Warning: true, Reason: "TunnelDead",
			Message: "The tunnel's link or worker is gone. Its traffic is stopped until the agent has revived it.",
		}
	case s.Unanswered != 0:
		return kube.Event{
			Warning: true, Reason: "TunnelUnanswered", Message: fmt.Sprintf("The tunnel is unanswered (%s): %s.", s.Unanswered, s.trace),
		}
	}
	return kube.Event{}
}

// readiness is the status of the pod's condition, with its reason.
func (s snapshot) readiness() (status string, why kube.Event) {
	problem := s.problem()
	switch {
	case problem.Warning:
		return "False", problem
	case !s.Snapshot.HasAnswered():
		return "False", kube.Event{Reason: "TunnelStarting", Message: "The tunnel has not answered yet."}
	}
	return "True", kube.Event{Reason: "TunnelAnswers"}
}

// events returns what there is to say between two snapshots.
func events(before, now snapshot, server, whyFailedOver string) (all []kube.Event) {
	was := before.problem()
	is := now.problem()
	if is.Warning && is.Reason != was.Reason {
		all = append(all, is)
	}
	if now.failovers > before.failovers {
		message := fmt.Sprintf("The tunnel has failed over to the server %q: %s.", server, whyFailedOver)
		all = append(all, kube.Event{Reason: "TunnelMoved", Message: message})
	}
	if was.Warning && !is.Warning {
		all = append(all, kube.Event{Reason: "TunnelRecovered", Message: "The tunnel works again."})
	}
	if now.sharesKey && !before.sharesKey {
		all = append(all, kube.Event{Warning: true, Reason: "TunnelKeyShared",
			Message: "Another pod on this node has the same WireGuard key, and the server answers only one at a time. " +
				"Set keybridge/share for both, give each its own secret, or use a ticket."})
	}
	return all
}
