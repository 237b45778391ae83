// Package via holds the tunnels through which a gateway's profiles leave.
//
//	the gateway's link ── a mark and a rule ──► a veth ──► a hub ── WireGuard ──► the provider
//
// Each tunnel is a hub in a state folder of the gateway's own, with the gateway's machine as its only member. An agent runs
// in the gateway's process for them, so they fail over, follow their secrets and are repaired as any hub is.
package via

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"path/filepath"
	"slices"
	"time"

	"github.com/keybridge-cni/keybridge/internal/agent"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// memberNetwork has an empty folder for each secret whose hub the gateway is a member of.
const memberNetwork = "_gateway"

// Tunnels are those of one gateway. Its methods must not overlap.
type Tunnels struct {
	// StateDir, Link and Engine are the gateway's. SecretsDir is its file store.
	StateDir, Link, SecretsDir string
	Engine                     spec.Engine
	Log                        *slog.Logger

	// stopAgent is nil while none runs.
	stopAgent func()
}

// A Status says what a tunnel gives the workloads.
type Status struct {
	// Families is empty until the tunnel has been made. It and DNS are those of the server in use.
	Families []netip.Prefix
	DNS      []netip.Addr
	// Problem is nil if the provider answers.
	Problem error
}

func (t *Tunnels) syncer() *agent.Syncer {
	const concurrency = 4
	return &agent.Syncer{Dir: state.Dir(filepath.Join(t.StateDir, "via")), Log: t.Log, Concurrency: concurrency}
}

// Hold makes or repairs the tunnels of these secrets, and removes all others.
func (t *Tunnels) Hold(ctx context.Context, secrets []string) (map[string]Status, error) {
	node := t.syncer().Node()
	held, err := node.Dir.List(memberNetwork)
	for _, key := range held {
		if !slices.Contains(secrets, key.ContainerID) {
			err = errors.Join(err, t.member(key.ContainerID).leave(ctx))
		}
	}
	if len(secrets) == 0 {
		t.Close()
		return nil, err
	}
	statuses := map[string]Status{}
	for _, secret := range secrets {
		statuses[secret] = t.member(secret).keep(ctx)
	}
	if t.stopAgent == nil {
		t.startAgent()
	}
	return statuses, err
}

// Close stops the agent, and leaves the tunnels as they are.
func (t *Tunnels) Close() {
	if t.stopAgent != nil {
		t.stopAgent()
		t.stopAgent = nil
	}
}

func (t *Tunnels) startAgent() {
	const resyncInterval, restartPause = 5 * time.Minute, 5 * time.Second
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan struct{})
	t.stopAgent = func() {
		cancel()
		<-ended
	}
	go func() {
		defer close(ended)
		for ctx.Err() == nil {
			a := &agent.Agent{
				Syncer: t.syncer(), Interval: resyncInterval, Serves: state.Key.IsHub,
				Collect: func(context.Context) []agent.Outcome { return nil }, RestoreNode: t.syncer().KeepHubs,
			}
			if err := a.Run(ctx, nil); err != nil {
				t.Log.Error("the tunnels of via have no failover: " + fault.Message(err))
			}
			select {
			case <-ctx.Done():
			case <-time.After(restartPause):
			}
		}
	}()
}
