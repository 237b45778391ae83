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
)

// Reporter follows the tunnels of a node's pods.
type Reporter struct {
	kube.API
	Dir state.Dir
	Log *slog.Logger

	mu   sync.Mutex
	pods map[state.Key]*pod
	wake chan struct{}
}

// A pod is what has been seen of one tunnel, and what Kubernetes is yet to be told.
type pod struct {
	kube.PodRef
	seen   sight
	unsent []kube.Event
	// gate is the condition's status and reason as it was last written: empty before that, and noGate for a pod without one.
	gate string
}

const noGate = "none"

// New returns a reporter that is ready for [Reporter.Observe].
func New(api kube.API, dir state.Dir, log *slog.Logger) *Reporter {
	return &Reporter{API: api, Dir: dir, Log: log, pods: map[state.Key]*pod{}, wake: make(chan struct{}, 1)}
}

// Observe looks at an attachment now. It never waits for the API server.
func (r *Reporter) Observe(key state.Key) {
	r.mu.Lock()
	defer r.mu.Unlock()
	record, _ := r.Dir.Load(key) // The agent reports one that is damaged.
	if record == nil || record.Phase != state.Ready || record.Applied == nil || record.Secret.PodUID == "" {
		delete(r.pods, key)
		return
	}
	condition, err := reconcile.ConditionOf(r.Dir, key)
	if err != nil {
		return
	}
	now := sight{condition, record.Moves, r.Dir.SharesKey(key, record.Applied.Server().PublicKey)}
	p := r.pods[key]
	if p == nil {
		p = &pod{PodRef: kube.PodRef{Namespace: record.Secret.Namespace, Name: record.Secret.Pod, UID: record.Secret.PodUID}, seen: sight{moves: now.moves}}
		r.pods[key] = p
	}
	p.unsent = append(p.unsent, events(p.seen, now, record.Applied.Choices.Server)...)
	p.unsent, p.seen = p.unsent[max(0, len(p.unsent)-maxUnsent):], now
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

// Run talks to the API server until ctx ends.
func (r *Reporter) Run(ctx context.Context) {
	for sweep, reported := time.After(0), ""; ctx.Err() == nil; {
		select {
		case <-ctx.Done():
		case <-r.wake:
		case <-sweep:
			keys, _ := r.Dir.All()
			for _, key := range slices.AppendSeq(keys, maps.Keys(r.snapshot())) {
				r.Observe(key)
			}
			sweep = time.After(sweepInterval)
			continue
		}
		var first error
		for _, p := range r.snapshot() {
			if err := r.send(ctx, p); !errors.Is(err, kubernetes.ErrNotFound) {
				first = cmp.Or(first, err)
			}
		}
		if message := fault.Message(first); message != reported && ctx.Err() == nil {
			if reported = message; first != nil {
				r.Log.Warn("cannot report to Kubernetes: " + message)
			}
		}
	}
}

func (r *Reporter) snapshot() map[state.Key]*pod {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.pods)
}

func (r *Reporter) send(ctx context.Context, p *pod) error {
	r.mu.Lock()
	seen, unsent := p.seen, p.unsent
	p.unsent = nil
	r.mu.Unlock()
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

func (r *Reporter) setGate(ctx context.Context, p *pod, seen sight) error {
	if p.gate == "" {
		var object struct {
			Spec struct {
				ReadinessGates []struct{ ConditionType string }
			}
		}
		if err := r.Send(ctx, http.MethodGet, p.Path(), nil, &object); err != nil {
			return err
		} else if !slices.Contains(object.Spec.ReadinessGates, struct{ ConditionType string }{kube.ReadinessGate}) {
			p.gate = noGate
		}
	}
	status, why := "True", kube.Event{Reason: "TunnelAnswers"}
	if problem := seen.problem(); problem.Warning {
		status, why = "False", problem
	} else if !seen.Answered {
		status, why = "False", kube.Event{Reason: "TunnelStarting", Message: "The tunnel has not answered yet."}
	}
	if p.gate == noGate || p.gate == status+why.Reason {
		return nil
	}
	// With the UID, the patch cannot reach a namesake.
	err := r.Send(ctx, http.MethodPatch, p.Path()+"/status", kube.Object{"metadata": kube.Object{"uid": p.UID}, "status": kube.Object{"conditions": []kube.Object{{
		"type": kube.ReadinessGate, "status": status, "reason": why.Reason, "message": why.Message, "lastTransitionTime": time.Now().UTC().Format(time.RFC3339),
	}}}}, nil)
	if err == nil {
		p.gate = status + why.Reason
	}
	return err
}
