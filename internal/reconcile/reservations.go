package reconcile

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A server sends a key's traffic to wherever it has last heard that key. This file keeps a trial from taking another workload's.

// Reservations keeps the searches of one process off each other's keys, until a move has claimed one. Its zero value is ready.
type Reservations struct{ held sync.Map }

// reserve waits a little for a key that another search is trying. It returns nil if the key is not free on that server.
func (s *search) reserve(ctx context.Context, server spec.Server) (release func()) {
	if server.CanEnrol() {
		return func() {} // Its key is the workload's alone.
	}
	name := server.PublicKey
	if name == s.from.Server().PublicKey {
		name += server.Peers[0].PublicKey
	}
	for deadline := time.Now().Add(trialTimeout); ; time.Sleep(headStart) {
		if ctx.Err() != nil || time.Now().After(deadline) || s.isTaken(server) {
			return nil
		}
		if _, held := s.reserved.held.LoadOrStore(name, s.Record.Key); !held {
			break
		}
	}
	release = sync.OnceFunc(func() { s.reserved.held.Delete(name) })
	// Its last holder may have moved there just now.
	if s.isTaken(server) {
		release()
		return nil
	}
	return release
}

// isTaken reports whether another workload has a server's key. The tunnel's own key is taken only where the other is.
func (s *search) isTaken(server spec.Server) bool {
	others := s.Dir.OtherUsers(s.Record.Key, server.PublicKey)
	if server.PublicKey != s.from.Server().PublicKey {
		return len(others) > 0
	}
	return slices.ContainsFunc(others, func(other state.Key) bool {
		r, err := s.Dir.Load(other)
		return err != nil || r != nil && (sharesPeer(tunnelOf(r.Applied), server) || sharesPeer(tunnelOf(r.Pending), server))
	})
}

// sharesPeer takes a tunnel that may be nil.
func sharesPeer(t *spec.Tunnel, server spec.Server) bool {
	return t != nil && slices.ContainsFunc(server.Peers, func(peer spec.Peer) bool {
		_, found := findPeer(t.Server(), peer.PublicKey)
		return found
	})
}
