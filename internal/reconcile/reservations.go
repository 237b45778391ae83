package reconcile

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A server sends a key's traffic to wherever it has last heard that key. This file keeps a workload off another's seat.

// Reservations keeps the searches of one process off each other's keys, until a move has claimed one. Its zero value is ready.
type Reservations struct{ held sync.Map }

// reserve waits a little for a key that another search is trying. It returns nil if the key is not free on that server.
func (s *search) reserve(ctx context.Context, server spec.Server) (release func()) {
	if server.CanEnrol() {
		return func() {} // Its key is the workload's alone.
	}
	seat := server.KeyClaim()
	for deadline := time.Now().Add(trialTimeout); ; time.Sleep(headStart) {
		if ctx.Err() != nil || time.Now().After(deadline) || s.isTaken(server) {
			return nil
		}
		if _, held := s.reserved.held.LoadOrStore(seat, s.Record.Key); !held {
			break
		}
	}
	release = sync.OnceFunc(func() { s.reserved.held.Delete(seat) })
	// Its last holder may have moved there just now.
	if s.isTaken(server) {
		release()
		return nil
	}
	return release
}

func (s *search) isTaken(server spec.Server) bool {
	return s.Dir.Neighbours(s.Record.Key).On(server.KeyClaim()) != nil
}

// claimFreeSeat returns the index of the first server whose key no other workload has; or else of the first
// on which no other holder of its key is; or -1.
func (a *Attachment) claimFreeSeat(ctx context.Context, servers []spec.Server) (int, error) {
	ownKey := ""
	if t := a.begin().tunnel(); t != nil {
		ownKey = t.Server().PublicKey
	}
	seats := make([]spec.KeyClaim, len(servers))
	for i := range servers {
		seats[i] = servers[i].KeyClaim()
	}
	ctx, cancel := context.WithTimeout(ctx, a.LockTimeout)
	defer cancel()
	return a.Entry.ClaimFreeKey(ctx, seats, ownKey)
}

// refuseSharedSeat fails if a workload that runs has a server's seat.
func (a *Attachment) refuseSharedSeat(ctx context.Context, server spec.Server) error {
	free, err := a.claimFreeSeat(ctx, []spec.Server{server})
	if free >= 0 || err != nil {
		return err
	}
	for _, other := range a.Dir.Neighbours(a.Record.Key).On(server.KeyClaim()) {
		if !a.hasEnded(other) {
			return fault.New(fault.Denied,
				"the secret's key is in use on each of its servers, and a second tunnel would cut the first off: "+
					"share that one with keybridgectl exec %s -- COMMAND, or use a file with another key or server", other.ContainerID)
		}
	}
	return nil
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

// sharesPeer reports whether a server has one of a tunnel's.
func sharesPeer(t *spec.Tunnel, server spec.Server) bool {
	return slices.ContainsFunc(server.Peers, func(peer spec.Peer) bool {
		_, found := findPeer(t.Server(), peer.PublicKey)
		return found
	})
}
