package reconcile

import (
	"context"
	"errors"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file keeps a workload from using a key at a server where another uses it. Package state says how a claim works.

// claimWait is how long a picker waits for claims that are locked. It outlasts another workload's handshake probe.
const claimWait = probeTimeout + 100*time.Millisecond

var errKeyInUse = errors.New("another workload uses the key at that server")

// lockClaim keeps other workloads from a server's key until unlock is called, or this process ends.
// It returns errKeyInUse if another holds the claim, or still has it locked when ctx ends.
func (a *Attachment) lockClaim(ctx context.Context, server *spec.Server) (unlock func(), err error) {
	if server.CanEnrol() {
		return func() {}, nil // A ticket's key is made for this workload alone.
	}
	lock, err := a.Dir.LockClaim(ctx, server.KeyClaim(), a.Record.Key)
	if errors.Is(err, state.ErrBusy) {
		return nil, errKeyInUse
	}
	if err != nil {
		return nil, err
	}
	unlock = func() { _ = lock.Close() }
	if a.holdersOf(server) != nil {
		unlock()
		return nil, errKeyInUse
	}
	return unlock, nil
}

// claim records a free claim. The attachment holds it until it next commits or rolls back, and then if its tunnel uses it.
func (a *Attachment) claim(ctx context.Context, server *spec.Server) error {
	// The agent may have locked it for this very workload, and wait for the attachment's lock that this call has.
	isOwnProbe := a.Dir.HasLockedClaim(server.KeyClaim(), a.Record.Key)
	if isOwnProbe && a.holdersOf(server) == nil {
		return a.recordClaim(server)
	}
	unlock, err := a.lockClaim(ctx, server)
	if err != nil {
		return err
	}
	defer unlock()
	return a.recordClaim(server)
}

func (a *Attachment) recordClaim(server *spec.Server) error {
	if server.PublicKey == "" {
		return nil // The key of a ticket is yet to be made.
	}
	return a.Entry.ClaimKey(server.KeyClaim())
}

// claimOrShare accepts a key that is in use, because a rolling update overlaps. With refuse, it does so only if the holders have ended.
func (a *Attachment) claimOrShare(ctx context.Context, server *spec.Server, refuse bool) error {
	ctx, cancel := context.WithTimeout(ctx, claimWait)
	defer cancel()
	if err := a.claim(ctx, server); !errors.Is(err, errKeyInUse) {
		return err
	}
	for _, other := range a.holdersOf(server) {
		if refuse && !a.hasEnded(other) {
			return fault.New(fault.Denied,
				"the secret's key is in use on each of its servers, and a second tunnel would cut the first off: "+
					"share that one with keybridgectl exec %s -- COMMAND, or use a file with another key or server", other.ContainerID)
		}
	}
	return a.recordClaim(server)
}

func (a *Attachment) holdersOf(server *spec.Server) []state.Key {
	return a.Dir.Neighbours(a.Record.Key).On(server.KeyClaim())
}

func (a *Attachment) hasEnded(other state.Key) bool {
	r, _ := a.Dir.Load(other)
	if r == nil {
		return false // Its ADD is under way.
	}
	neighbour := &Attachment{Node: a.Node}
	defer neighbour.Close()
	return errors.Is(neighbour.EnterNamespaceOf(r), netns.ErrGone)
}

// sharedKeys returns a function that reports whether another workload has a public key. The running tunnel's key does not count,
// since keeping it shares nothing more. The function remembers each key that is shared, as thousands of servers may have the same.
func (a *Attachment) sharedKeys() func(publicKey string) bool {
	running := a.begin().tunnel()
	shared := map[string]bool{}
	return func(publicKey string) bool {
		if running != nil && running.Server().PublicKey == publicKey {
			return false
		}
		shared[publicKey] = shared[publicKey] || a.Dir.Neighbours(a.Record.Key).Have(publicKey)
		return shared[publicKey]
	}
}
