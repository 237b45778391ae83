// Package report tells Kubernetes how each pod's tunnel is: by Events, and by a readiness gate.
package report

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/kube"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	// sweepInterval is for what the agent does not notice itself, and for what the API server has missed.
	sweepInterval = 10 * time.Second
	// maxUnsent bounds a pod's Events while the API server is away. The newest are kept.
	maxUnsent = 8
	// parallelSnapshots lets frozen workers be waited for beside the others.
	parallelSnapshots = 32
)

// Reporter follows the tunnels of a node's pods.
type Reporter struct {
	kube.API
	Dir state.Dir
	Log *slog.Logger

	// condition looks at a tunnel, which takes seconds if its worker is frozen.
	condition func(*state.Record) (reconcile.Condition, error)

	// mu guards pods, and what is yet to be sent for each. It is never held while anything is waited for.
	mu   sync.Mutex
	pods map[state.Key]*pod
	wake chan struct{}
}

// A pod is what has been seen of one tunnel, and what Kubernetes is yet to be told.
type pod struct {
	kube.PodRef
	// observing is held during an observation, so that those of one pod count in their order.
	observing sync.Mutex
	// isObserved is false until there is something in seen.
	isObserved bool
	seen       snapshot
	unsent     []kube.Event
	// gate is the condition's status and reason as it was last written: empty before that, and noGate for a pod without one.
	gate string
}

const noGate = "none"

// New returns a reporter that is ready for [Reporter.Observe].
func New(api kube.API, dir state.Dir, log *slog.Logger) *Reporter {
	r := &Reporter{API: api, Dir: dir, Log: log, pods: map[state.Key]*pod{}, wake: make(chan struct{}, 1)}
	r.condition = func(record *state.Record) (reconcile.Condition, error) { return reconcile.ConditionOf(dir, record) }
	return r
}

// Observe looks at an attachment now. It waits neither for the API server nor for another attachment.
func (r *Reporter) Observe(key state.Key) {
	p := r.podOf(key)
	if p == nil {
		return
	}
	p.observing.Lock()
	defer p.observing.Unlock()
	record, _ := r.Dir.Load(key) // It may have changed during the wait.
	condition, err := r.condition(record)
	if err != nil {
		return
	}
	if r.podOf(key) != p {
		return // Its DEL has begun during the observation, and has removed the tunnel on purpose.
	}
	carrier := r.Dir.Carrier(record)
	t := carrier.Tunnel()
	sharers := r.Dir.Neighbours(carrier.Key).On(t.Server().KeyClaim())
	now := snapshot{Condition: condition, failovers: carrier.Status.Failovers, sharesKey: sharers != nil}
	if condition.Unanswered != 0 {
		now.trace = p.seen.trace
		if p.seen.Unanswered == 0 {
			now.trace = reconcile.TraceOf(r.Dir, record)
		}
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	p.unsent = append(p.unsent, events(p.seen, now, t.Choices.Server, carrier.Status.LastFailover.Why)...)
	p.unsent = p.unsent[max(0, len(p.unsent)-maxUnsent):]
	p.seen = now
	p.isObserved = true
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

// podOf returns nil for an attachment that is not a pod's with a tunnel.
func (r *Reporter) podOf(key state.Key) *pod {
	record, _ := r.Dir.Load(key) // The agent reports one that is damaged.
	r.mu.Lock()
	defer r.mu.Unlock()
	if record == nil || record.Phase != state.Ready || record.Tunnel() == nil || record.Identity().PodUID == "" {
		delete(r.pods, key)
		return nil
	}
	if r.pods[key] == nil {
		id := record.Identity()
		seen := snapshot{failovers: r.Dir.Carrier(record).Status.Failovers}
		r.pods[key] = &pod{PodRef: kube.PodRef{Namespace: id.Namespace, Name: id.Pod, UID: id.PodUID}, seen: seen}
	}
	return r.pods[key]
}

// sweep looks at every attachment, again and again, until ctx ends.
func (r *Reporter) sweep(ctx context.Context) {
	for {
		keys, _ := r.Dir.All()
		var observations errgroup.Group
		observations.SetLimit(parallelSnapshots)
		for _, key := range slices.AppendSeq(keys, maps.Keys(r.allPods())) {
			observations.Go(func() error {
				r.Observe(key)
				return nil
			})
		}
		_ = observations.Wait()
		select {
		case <-ctx.Done():
			return
		case <-time.After(sweepInterval):
		}
	}
}

// Run talks to the API server until ctx ends.
func (r *Reporter) Run(ctx context.Context) {
	go r.sweep(ctx)
	var last fault.Last
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.wake:
		}
		var first error
		for _, p := range r.allPods() {
			if err := r.send(ctx, p); !errors.Is(err, kubernetes.ErrNotFound) {
				first = cmp.Or(first, err)
			}
		}
		if last.IsNew(first) && ctx.Err() == nil {
			r.Log.Warn("cannot report to Kubernetes: " + fault.Message(first))
		}
	}
}

func (r *Reporter) allPods() map[state.Key]*pod {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.pods)
}

func (r *Reporter) send(ctx context.Context, p *pod) error {
	r.mu.Lock()
	isObserved, seen, unsent := p.isObserved, p.seen, p.unsent
	p.unsent = nil
	r.mu.Unlock()
	if !isObserved {
		return nil
	}
	gateErr := r.setGate(ctx, p, seen)
	for i, event := range unsent {
		if err := r.Post(ctx, p.PodRef, event); err != nil {
			r.mu.Lock()
			defer r.mu.Unlock()
			p.unsent = slices.Concat(unsent[i:], p.unsent)
			return err
		}
	}
	return gateErr
}

func (r *Reporter) setGate(ctx context.Context, p *pod, seen snapshot) error {
	if p.gate == "" {
		hasGate, err := r.hasGate(ctx, p)
		if err != nil {
			return err
		}
		if !hasGate {
			p.gate = noGate
		}
	}
	status, why := seen.readiness()
	if p.gate == noGate || p.gate == status+why.Reason {
		return nil
	}
	condition := kube.Object{
		"type": kube.ReadinessGate, "status": status, "reason": why.Reason, "message": why.Message,
		"lastTransitionTime": time.Now().UTC().Format(time.RFC3339),
	}
	// With the UID, the patch cannot reach a namesake.
	patch := kube.Object{"metadata": kube.Object{"uid": p.UID}, "status": kube.Object{"conditions": []kube.Object{condition}}}
	if err := r.Send(ctx, http.MethodPatch, p.Path()+"/status", patch, nil); err != nil {
		return err
	}
	p.gate = status + why.Reason
	return nil
}

func (r *Reporter) hasGate(ctx context.Context, p *pod) (bool, error) {
	type gate struct{ ConditionType string }
	var object struct {
		Spec struct{ ReadinessGates []gate }
	}
	err := r.Send(ctx, http.MethodGet, p.Path(), nil, &object)
	return slices.Contains(object.Spec.ReadinessGates, gate{kube.ReadinessGate}), err
}
