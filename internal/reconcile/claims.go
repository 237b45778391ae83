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
	if a.isHeld(server) {
		unlock()
		return nil, errKeyInUse
	}
	return unlock, nil
}

// claim records a free claim. The attachment holds it until it next commits or rolls back, and then if its tunnel uses it.
func (a *Attachment) claim(ctx context.Context, server *spec.Server) error {
	// The agent may have locked it for this very workload, and wait for the attachment's lock that this call has.
	isOwnProbe := a.Dir.HasLockedClaim(server.KeyClaim(), a.Record.Key)
	if isOwnProbe && !a.isHeld(server) {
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

// refuseKey is the error for a secret whose key is in use on each of its servers.
func (a *Attachment) refuseKey(server *spec.Server) error {
	holder, isHeld := a.holderOf(server)
	if a.isRoots(server) {
		return fault.New(fault.Denied, "the secret's key is in use by a workload of root's, and a second tunnel would cut that one off: "+
			"use its tunnel with sudo keybridgectl exec, or use a file with another key")
	}
	if !isHeld {
		return fault.New(fault.TryAgain, "other workloads keep trying the secret's key: try again")
	}
	cure := "set share for both"
	switch {
	case holder.IsHub():
		cure = "set share, with the same secret and servers as its members"
	case !netns.OwnsNode():
		cure = "join it with keybridgectl exec " + a.Dir.Describe(holder) // There are no hubs without root.
	}
	return fault.New(fault.Denied,
		"the secret's key is in use by %s, and a second tunnel would cut that one off: %s, or use a file with another key or server",
		a.Dir.Describe(holder), cure)
}

// holderOf returns another attachment that holds a server's key claim, and has not ended.
func (a *Attachment) holderOf(server *spec.Server) (_ state.Key, isHeld bool) {
	for _, other := range a.Dir.Neighbours(a.Record.Key).On(server.KeyClaim()) {
		if !a.HasEnded(other) {
			return other, true
		}
	}
	return state.Key{}, false
}

func (a *Attachment) isHeld(server *spec.Server) bool {
	_, isHeld := a.holderOf(server)
	return isHeld || a.isRoots(server)
}

// isRoots is for an ordinary user's attachment, whose state folder has none of root's claims.
func (a *Attachment) isRoots(server *spec.Server) bool {
	return !netns.OwnsNode() && a.Dir != state.RootDir && state.RootHolds(server.KeyClaim())
}

// HasEnded reports whether an attachment's namespace is gone for good. That of a hub is made anew.
func (n Node) HasEnded(key state.Key) bool {
	r, _ := n.Dir.Load(key)
	if r == nil || key.IsHub() {
		return false // Without a record, its ADD is under way.
	}
	neighbour := &Attachment{Node: n}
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
