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
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// lockTimeout is as long as a plugin's call waits under the default timeout.
const lockTimeout = 40 * time.Second

// MovePolicy says when a sync takes a tunnel to its next server.
type MovePolicy int

// The policies.
const (
	MoveNever MovePolicy = iota
	// MoveIfUnanswered is the command's.
	MoveIfUnanswered
	// MoveSilent is for a caller that has found the tunnel unanswered itself.
	MoveSilent
	MoveAlways
)

// Syncer brings live attachments in line with their secrets.
type Syncer struct {
	Dir state.Dir
	Log *slog.Logger
	// Concurrency bounds the attachments that are worked on at once.
	Concurrency int
	// NoRevive is for a process whose children end with it, as in a pod.
	NoRevive bool
	// Force applies a secret that looks cut off.
	Force bool
	Moves MovePolicy
	// Fetched, if set, hears of every request to a store.
	Fetched func(storeType string, took time.Duration, err error)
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

	// masquerade and addresses are the attachment's, for [forgetUntranslated].
	masquerade, addresses []netip.Prefix
}

// A pass is one run over some attachments, with one login for each store.
type pass struct {
	Syncer
	mu      sync.Mutex
	sources map[string]*source
}

// Sync makes one pass over these attachments.
func (s Syncer) Sync(ctx context.Context, keys []state.Key) []Outcome {
	p := &pass{Syncer: s, sources: map[string]*source{}}
	defer p.close(ctx)
	outcomes := make([]Outcome, len(keys))
	var group errgroup.Group
	group.SetLimit(s.Concurrency)
	for i, key := range keys {
		group.Go(func() error { outcomes[i] = p.sync(ctx, key); return nil })
	}
	_ = group.Wait()
	s.forgetUntranslated(outcomes)
	return outcomes
}

func (p *pass) sync(ctx context.Context, key state.Key) Outcome {
	a := &reconcile.Attachment{Node: reconcile.Node{Dir: p.Dir, Log: p.Log.With("attachment", key.String()), LockTimeout: lockTimeout, NoRevive: p.NoRevive}}
	defer a.Close()
	outcome := Outcome{Key: key}
	var err error
	if outcome.Skipped, err = p.run(ctx, a, key); err != nil {
		outcome.Problem = fault.Message(err)
	}
	outcome.Changed = append([]string{}, a.Changed...)
	if a.Record != nil && a.NS != nil && len(a.Record.Masquerade) > 0 {
		outcome.masquerade, outcome.addresses = a.Record.Masquerade, a.UnderlayAddresses()
	}
	return outcome
}

func (p *pass) run(ctx context.Context, a *reconcile.Attachment, key state.Key) (skipped string, err error) {
	before, err := a.Dir.Load(key)
	if err != nil {
		return "", err
	}
	if before == nil || before.Phase == state.Adding && before.Applied == nil || ctx.Err() != nil {
		return "its ADD has not finished, or this sync was stopped", nil
	}
	if err := a.Enter(before.NetNS.Open()); err != nil && !errors.Is(err, netns.ErrGone) {
		return "", err
	}
	// The store is asked without the lock, so that a slow one never holds up a DEL.
	var f fetched
	if before.Phase == state.Ready && before.Tunnel() != nil && a.NS != nil {
		f = p.fetch(ctx, before)
	}
	if err := a.Lock(ctx, key); err != nil {
		return "", err
	}
	if a.Record, err = a.Dir.Load(key); err != nil {
		return "", err
	}
	// Once begun, a change is finished.
	ctx = context.WithoutCancel(ctx)
	switch {
	case a.Entry == nil || a.Record == nil || overtaken(before, a.Record):
		return "another call has changed it meanwhile", nil
	case a.Record.Phase == state.Releasing:
		if err = cni.FinishDel(ctx, a); err == nil {
			a.Changed = append(a.Changed, "finished its DEL")
		}
		return "", err
	case a.NS == nil && a.Record.Delegate == nil && a.Record.Phase == state.Ready:
		// It holds no lease, and a runtime whose chain has lost keybridge sends it no DEL.
		if err = cni.FinishDel(ctx, a); err == nil {
			a.Changed = append(a.Changed, "removed it, since its namespace is gone")
		}
		return "", err
	case a.NS == nil:
		return "its namespace is gone, and DEL or GC will remove it", nil
	case a.Record.Phase == state.Adding:
		return "", errors.Join(errors.New("a repeated ADD stopped while it replaced the interface: repeat it, or restart the workload"), a.Restore(ctx))
	}
	return "", p.applyAndMove(ctx, a, f)
}

// applyAndMove gives a tunnel that is unanswered one step: whatever has changed, or else its next server.
func (p *pass) applyAndMove(ctx context.Context, a *reconcile.Attachment, f fetched) error {
	change := reconcile.Change{
		Proposal: f.proposal, Version: f.item.Version, Folder: f.item.Folder, Force: p.Force,
		LookUp: resolve.LookUpWithin(cmp.Or(f.timeout, moveTimeout)), Enrol: resolve.Enroller{Values: f.values, Timeout: f.timeout}.Enrol,
	}
	// A gateway that is away must not hold up each of its tunnels in turn.
	ctx = remote.WithOutages(ctx, p.Dir.Outages())
	if a.Record.Applied == nil {
		return p.apply(ctx, a, change, f)
	}
	silent, problems := p.Moves == MoveSilent, []error{}
	if p.Moves == MoveIfUnanswered || p.Moves == MoveAlways {
		condition, _ := a.Condition()
		if silent = condition.Unanswered != ""; condition.Works() {
			problems = append(problems, a.NoteAnswer())
		}
	}
	if silent {
		problems = append(problems, a.NoteSilence())
	}
	change.KeepEndpoints = silent || p.Moves == MoveAlways
	problems = append(problems, p.apply(ctx, a, change, f))
	stepped := slices.ContainsFunc(a.Changed, func(part string) bool { return part != string(datapath.PartKillSwitch) })
	if a.Record.Cut || p.Moves != MoveAlways && (!silent || stepped) {
		return errors.Join(problems...)
	}
	if err := a.Move(ctx, change); p.Moves == MoveAlways || !errors.Is(err, reconcile.ErrNoOtherServer) {
		problems = append(problems, err)
	}
	if silent {
		problems = append(problems, a.ChangePort(), a.Call())
	}
	return errors.Join(problems...)
}

// apply follows the secret if it can, and otherwise keeps what runs.
func (p *pass) apply(ctx context.Context, a *reconcile.Attachment, change reconcile.Change, f fetched) error {
	if f.err == nil {
		f.err = a.Apply(ctx, change)
	}
	if f.err == nil && a.Record.Applied != nil && reconcile.KeyIsDue(a.Record.Applied) {
		f.err = a.RenewKey(ctx, change)
	}
	if f.err == nil || errors.Is(f.err, firewall.ErrTaken) {
		return f.err
	}
	problems := []error{f.err}
	if err := a.Restore(ctx); err != nil && err.Error() != f.err.Error() {
		problems = append(problems, err)
	}
	if f.deleted {
		problems = append(problems, a.Cut())
	}
	return errors.Join(problems...)
}

// overtaken reports whether what was fetched for one record may be out of date for the other.
func overtaken(before, now *state.Record) bool {
	return now.Phase != before.Phase || !now.Added.Equal(before.Added) || now.Cut != before.Cut || now.NetNS.ID != before.NetNS.ID ||
		!state.SameTunnel(before.Applied, now.Applied) || !state.SameTunnel(before.Pending, now.Pending) ||
		now.Tunnel() != nil && (now.Secret.Version != before.Secret.Version || now.Secret.Ref != before.Secret.Ref)
}

// forgetUntranslated revives the flows that began while the node had no masquerade rule, whoever
// has restored that since.
func (s Syncer) forgetUntranslated(outcomes []Outcome) {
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
