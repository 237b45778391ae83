package agent

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/cni"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	// lockTimeout is as long as a plugin's call waits under the default timeout.
	lockTimeout = 40 * time.Second
	// workerTimeout is how long a worker has to answer before it is replaced.
	workerTimeout = 3 * time.Second
	// maxFetches bounds how often a sync starts again because other calls keep changing the attachment.
	maxFetches = 5
)

var errOutdated = errors.New("other calls keep changing it: run keybridgectl sync again")

// Syncer brings live attachments in line with their secrets. It keeps its stores' clients until [Syncer.Close].
type Syncer struct {
	Dir state.Dir
	Log *slog.Logger
	// Concurrency bounds the attachments that are worked on at once, and the requests to one store.
	Concurrency int
	// NoRevive is for a process whose children end with it, as in a pod.
	NoRevive bool
	// Force applies a secret that looks cut off.
	Force bool
	// AllowNarrower lets into clear what a secret has given up while its workload ran.
	AllowNarrower bool
	// Fetched, if set, hears of every request to a store.
	Fetched func(storeType string, took time.Duration, err error)

	// gatewayClient and openDatapath are nil except in the model test, which has no network.
	gatewayClient enrol.Client
	openDatapath  func(netns.Ref) (reconcile.Datapath, error)

	outages outages
	mu      sync.Mutex
	clients map[string]*client
}

// Outcome is what a sync did to one attachment.
type Outcome struct {
	state.Key
	// Changed is empty when nothing was touched.
	Changed []string `json:"changed"`
	// Skipped says why the attachment was left alone.
	Skipped string `json:"skipped,omitempty"`
	// Problem says what is still wrong.
	Problem string `json:"problem,omitempty"`

	// masquerade and addresses are the attachment's, for [Syncer.forgetUntranslated].
	masquerade, addresses []netip.Prefix
}

// Merge adds more outcomes to those of the same attachments.
func Merge(outcomes, more []Outcome) []Outcome {
	for _, other := range more {
		i := slices.IndexFunc(outcomes, func(o Outcome) bool { return o.Key == other.Key })
		if i < 0 {
			outcomes = append(outcomes, other)
			continue
		}
		outcomes[i].Changed = append(outcomes[i].Changed, other.Changed...)
		outcomes[i].Problem = cmp.Or(outcomes[i].Problem, other.Problem)
	}
	return outcomes
}

// Sync has these attachments follow their secrets, and takes each unanswered tunnel one step on.
func (s *Syncer) Sync(ctx context.Context, keys []state.Key) []Outcome {
	return s.visitAll(ctx, keys, (*visit).followOrHeal)
}

// Next is [Syncer.Sync] that fails each tunnel over to its next server, even if this one answers.
func (s *Syncer) Next(ctx context.Context, keys []state.Key) []Outcome {
	return s.visitAll(ctx, keys, (*visit).failOver)
}

// visitAll begins with the hubs, since their members follow them.
func (s *Syncer) visitAll(ctx context.Context, keys []state.Key, do action) []Outcome {
	hubs, others := s.withHubs(keys)
	outcomes := append(s.visitEach(ctx, hubs, do), s.visitEach(ctx, others, do)...)
	s.forgetUntranslated(outcomes)
	return outcomes
}

func (s *Syncer) visitEach(ctx context.Context, keys []state.Key, do action) []Outcome {
	outcomes := make([]Outcome, len(keys))
	var group errgroup.Group
	group.SetLimit(s.Concurrency)
	for i, key := range keys {
		group.Go(func() error {
			outcomes[i] = s.visit(ctx, key, nil, do)
			return nil
		})
	}
	_ = group.Wait()
	return outcomes
}

func (s *Syncer) gateways() enrol.Client { return cmp.Or[enrol.Client](s.gatewayClient, enrol.HTTPS{}) }

// Node returns the surroundings of each attachment.
func (s *Syncer) Node() reconcile.Node {
	return reconcile.Node{
		Dir: s.Dir, Log: s.Log, LockTimeout: lockTimeout, WorkerTimeout: workerTimeout, NoRevive: s.NoRevive, OpenDatapath: s.openDatapath,
	}
}

func (s *Syncer) attachment(key state.Key) *reconcile.Attachment {
	node := s.Node()
	node.Log = s.Log.With("attachment", s.Dir.Label(key))
	return &reconcile.Attachment{Node: node}
}

// visit fetches an attachment's secret, and acts on it. It starts again if another call has got in between.
// An earlier fetch, which may be nil, saves that request while it is of use.
func (s *Syncer) visit(ctx context.Context, key state.Key, earlier *pendingFetch, do action) Outcome {
	v := &visit{earlier: earlier}
	for fetches := 1; ; fetches++ {
		v.Attachment = s.attachment(key)
		skipped, err := s.try(ctx, v, key, do)
		outcome := flowsOf(v.Attachment)
		outcome.Key = key
		outcome.Changed = v.Changes.Words()
		outcome.Skipped = skipped
		outcome.Problem = fault.Message(err)
		v.Close()
		if !errors.Is(err, errOutdated) || fetches == maxFetches {
			return outcome
		}
	}
}

// flowsOf returns an outcome with what [Syncer.forgetUntranslated] needs to know of an attachment.
func flowsOf(a *reconcile.Attachment) Outcome {
	if a.Record == nil || a.Datapath == nil || len(a.Record.Masquerade) == 0 {
		return Outcome{}
	}
	return Outcome{Key: a.Record.Key, masquerade: a.Record.Masquerade, addresses: a.UnderlayAddresses()}
}

func (s *Syncer) try(ctx context.Context, v *visit, key state.Key, do action) (skipped string, err error) {
	before, err := s.Dir.Load(key)
	if err != nil {
		return "", err
	}
	if before == nil || before.Phase == state.Adding && before.Applied == nil || ctx.Err() != nil {
		return "its ADD has not finished, or this sync was stopped", nil
	}
	err = v.EnterNamespaceOf(before)
	if err != nil && !errors.Is(err, netns.ErrGone) {
		return "", err
	}
	if isWatched(before) && v.Datapath != nil {
		v.remember(before)
		v.fetched = s.fetchWhole(ctx, before, v.earlier)
	}
	if err := v.LockAndLoad(ctx, key); err != nil {
		return "", err
	}
	switch {
	case v.Record == nil:
		return "another call has removed it meanwhile", nil
	case isOutdated(before, v.Record):
		return "", errOutdated
	}
	// Once begun, a change is finished.
	return v.settle(remote.WithOutages(context.WithoutCancel(ctx), &s.outages), do)
}

// settle does what the attachment's phase calls for.
func (v *visit) settle(ctx context.Context, do action) (skipped string, err error) {
	r := v.Record
	switch {
	case r.Phase == state.Releasing:
		return "", v.finishDel(ctx, "finished its DEL")
	case v.Datapath == nil && r.IsHub():
		return "", errors.New("its namespace is gone: run keybridgectl sync on the node")
	case v.Datapath == nil && r.Delegate == nil && r.Phase == state.Ready:
		// It holds no lease, and a runtime whose chain has lost keybridge sends it no DEL.
		return "", v.finishDel(ctx, "removed it, since its namespace is gone")
	case v.Datapath == nil:
		return "its namespace is gone, and DEL or GC will remove it", nil
	case r.Phase == state.Adding:
		stopped := errors.New("a repeated ADD stopped while it replaced the interface: repeat it, or restart the workload")
		return "", errors.Join(stopped, v.Restore(ctx))
	case r.Tunnel() == nil:
		return "", v.Restore(ctx)
	case r.Tunnel().Spec.IsMember():
		return "", v.follow(ctx) // Its health and its servers are its hub's.
	}
	return "", do(v, ctx)
}

func (v *visit) finishDel(ctx context.Context, remark string) error {
	if err := cni.FinishDel(ctx, v.Attachment); err != nil {
		return err
	}
	v.Changes.Remark("%s", remark)
	return nil
}

// forgetUntranslated revives the flows that began while the node had no masquerade rule, whoever
// has restored that since.
func (s *Syncer) forgetUntranslated(outcomes []Outcome) {
	var subnets []netip.Prefix
	for _, o := range outcomes {
		subnets = append(subnets, o.masquerade...)
	}
	if len(subnets) == 0 {
		return
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	sources, err := firewall.ForgetUntranslated(slices.Compact(subnets))
	if err != nil {
		s.Log.Warn(fault.Message(err))
	}
	for i, o := range outcomes {
		if slices.ContainsFunc(o.addresses, func(p netip.Prefix) bool { return slices.Contains(sources, p.Addr()) }) {
			outcomes[i].Changed = append(outcomes[i].Changed, "flows without masquerade")
		}
	}
}
