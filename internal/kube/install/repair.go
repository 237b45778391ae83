package install

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"time"

	"github.com/cenkalti/backoff/v5"
	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/kube"
)

const (
	repairInterval = 5 * time.Second
	// chainGrace is how long a runtime may take to read a new conflist.
	chainGrace = 5 * time.Second
)

// podObject is what the repair reads of a pod.
type podObject struct {
	Metadata struct {
		kube.PodRef
		DeletionTimestamp string
		OwnerReferences   []struct {
			Kind       string
			Controller bool
		}
	}
	Status struct {
		StartTime             time.Time
		InitContainerStatuses []struct {
			Name             string
			State, LastState struct{ Terminated *struct{ ExitCode int } }
		}
	}
}

// A verdict is what the guard has made of a pod.
type verdict int

const (
	passed verdict = iota
	undecided
	stopped
)

// verdict returns passed for a pod without a guard too.
func (p *podObject) verdict() verdict {
	for _, c := range p.Status.InitContainerStatuses {
		ended := cmp.Or(c.State.Terminated, c.LastState.Terminated)
		switch {
		case c.Name != kube.GuardContainer:
		case ended != nil && ended.ExitCode == 0:
			return passed
		case ended != nil && ended.ExitCode == 1:
			return stopped
		default:
			return undecided
		}
	}
	return passed
}

// hasController is false for a static pod, whose mirror only comes back as it was.
func (p *podObject) hasController() bool {
	for _, owner := range p.Metadata.OwnerReferences {
		if owner.Controller && owner.Kind != "Node" {
			return true
		}
	}
	return false
}

// finishStartUp does what has waited for keybridge to be in the chain, and returns when nothing is left of it.
func (i *Installer) finishStartUp(ctx context.Context) {
	r := repair{Installer: i, chained: time.Now(), handled: map[string]bool{}, deletions: rate.NewLimiter(rate.Every(2*time.Second), 5)}
	later := backoff.ExponentialBackOff{InitialInterval: 2 * repairInterval, Multiplier: 2, MaxInterval: 5 * time.Minute}
	pause := repairInterval
	tainted := true
	for {
		var taintErr error
		if tainted {
			taintErr = i.removeTaints(ctx)
			tainted = taintErr != nil
		}
		more, err := r.round(ctx)
		err = errors.Join(taintErr, err)
		if err != nil && ctx.Err() == nil {
			i.Log.Warn("cannot remove the node's taint, or replace the pods that started before keybridge: " + fault.Message(err))
		} else if !more && time.Since(r.chained) > 2*chainGrace {
			return
		}
		if time.Since(r.chained) > 2*time.Minute {
			pause = later.NextBackOff()
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// A repair replaces the pods that started before keybridge was in the chain, and that the guard has
// therefore stopped. The kubelet would retry them for ever in the same sandbox, without another ADD.
// A pod that started later is never touched, so no fault can make it delete pods in a loop.
type repair struct {
	*Installer
	chained   time.Time
	handled   map[string]bool
	deletions *rate.Limiter
}

func (r *repair) round(ctx context.Context) (more bool, err error) {
	var list struct{ Items []*podObject }
	query := url.Values{"fieldSelector": {"spec.nodeName=" + r.NodeName + ",status.phase=Pending"}, "resourceVersion": {"0"}}
	if err := r.Send(ctx, http.MethodGet, "/api/v1/pods?"+query.Encode(), nil, &list); err != nil {
		return true, err
	}
	for _, pod := range list.Items {
		if pod.Status.StartTime.After(r.chained.Add(chainGrace)) || pod.Metadata.DeletionTimestamp != "" || r.handled[pod.Metadata.UID] {
			continue
		}
		switch pod.verdict() {
		case undecided:
			more = true
		case stopped:
			one := r.replace(ctx, pod)
			r.handled[pod.Metadata.UID] = one == nil
			err = errors.Join(err, one)
		}
	}
	return more, err
}

func (r *repair) replace(ctx context.Context, pod *podObject) error {
	ref := pod.Metadata.PodRef
	event := kube.Event{Warning: true, Reason: "TunnelMissing"}
	event.Message = "This pod started before keybridge was installed on its node, and has no tunnel. "
	if !pod.hasController() {
		event.Message += "Delete it, and create it again."
		return r.Post(ctx, ref, event)
	}
	if err := r.deletions.Wait(ctx); err != nil {
		return err
	}
	r.Log.Info("deleting a pod that started without its tunnel", "namespace", ref.Namespace, "pod", ref.Name)
	err := r.Send(ctx, http.MethodDelete, ref.Path(), kube.Object{"preconditions": kube.Object{"uid": ref.UID}}, nil)
	if err != nil {
		return err
	}
	event.Message += "keybridge has deleted it, so that its controller makes another."
	return r.Post(ctx, ref, event)
}
