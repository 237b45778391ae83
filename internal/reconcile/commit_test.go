package reconcile_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/test/sim"
)

// A config is what differs between the WireGuard files of these tests.
type config struct {
	key               byte
	endpoint, address string
	protected         []string
}

var firstConfig = config{1, "192.0.2.1", "10.9.0.2/32", []string{"10.1.0.0/16", "10.2.0.0/16"}}

// Each of these follows firstConfig.
var nextConfigs = map[string]config{
	"a new key":        {2, "192.0.2.1", "10.9.0.2/32", firstConfig.protected},
	"another endpoint": {1, "192.0.2.2", "10.9.0.2/32", firstConfig.protected},
	"wider":            {1, "192.0.2.1", "10.9.0.2/32", []string{"10.0.0.0/8"}},
	"narrower":         {1, "192.0.2.1", "10.9.0.2/32", []string{"10.1.0.0/16"}},
	"everything":       {2, "192.0.2.2", "10.9.0.3/32", []string{"10.2.0.0/16", "10.4.0.0/16"}},
}

func (c config) privateKey() wgtypes.Key { return wgtypes.Key{1: c.key} }

func (c config) prefixes() (prefixes []netip.Prefix) {
	for _, text := range c.protected {
		prefixes = append(prefixes, netip.MustParsePrefix(text))
	}
	return prefixes
}

func (c config) offer() reconcile.Offer {
	server := spec.Server{
		Name: "wg0.conf", PrivateKey: secret.NewValue(c.privateKey().String()), PublicKey: c.privateKey().PublicKey().String(),
		Addresses: []netip.Prefix{netip.MustParsePrefix(c.address)}, Routed: c.prefixes(),
		Peers: []spec.Peer{{PublicKey: wgtypes.Key{1: 99}.String(), Host: c.endpoint, Port: 51820, AllowedIPs: c.prefixes()}},
	}
	tunnel := &spec.Spec{Link: "wg0", Servers: []spec.Server{server}, Protection: spec.Protection{Protected: c.prefixes()}}
	return reconcile.Offer{Completer: literalHosts{}, Wanted: reconcile.Wanted{
		Inputs: state.Inputs{Secret: new(state.Secret)}, Proposal: &spec.Proposal{Spec: tunnel, Server: server.Name},
		Engine: spec.EngineKernel, AllowsNarrower: true, AcceptsCutOff: true,
	}}
}

// literalHosts completes the servers whose hosts are addresses.
type literalHosts struct{ reconcile.Completer }

func (literalHosts) LookUp(_ context.Context, server *spec.Server) (spec.Hosts, error) {
	host := server.Peers[0].Host
	return spec.Hosts{host: {netip.MustParseAddr(host)}}, nil
}

// A workload has the tunnel of firstConfig. Before each step, it checks that nothing has stopped being protected too early.
type workload struct {
	t       *testing.T
	network *sim.Network
	ns      *sim.Namespace
	node    reconcile.Node
	key     state.Key
	// before runs before each step, with the step's number within the call.
	before func(number int, step sim.Step) error
	steps  []sim.Step
	// last is the namespace before the latest step.
	last sim.State
}

func newWorkload(t *testing.T) *workload {
	w := &workload{t: t, network: new(sim.Network), key: state.Key{Network: "net", ContainerID: "one", IfName: "eth0"}}
	w.ns = w.network.NewNamespace()
	w.node = reconcile.Node{
		Dir: state.Dir(t.TempDir()), Log: slog.New(slog.DiscardHandler), LockTimeout: time.Minute, OpenDatapath: w.network.Open,
	}
	a := &reconcile.Attachment{Node: w.node}
	defer a.Close()
	a.Record = &state.Record{Attachment: state.Attachment{Key: w.key, Phase: state.Adding, NetNS: w.ns.Ref}}
	var err error
	a.Entry, err = a.Dir.Create(t.Context(), w.key)
	require.NoError(t, err)
	require.NoError(t, a.EnterNamespaceOf(a.Record))
	require.NoError(t, establish(t.Context(), a, firstConfig))
	w.last = w.ns.State()
	w.network.Before = func(_ *sim.Namespace, step sim.Step) error {
		w.requireProtected()
		w.steps = append(w.steps, step)
		if w.before == nil {
			return nil
		}
		return w.before(len(w.steps)-1, step)
	}
	return w
}

// establish is an ADD that waits for the server's answer.
func establish(ctx context.Context, a *reconcile.Attachment, c config) error {
	offer, err := a.Select(ctx, c.offer())
	if err != nil {
		return err
	}
	return a.Establish(ctx, offer, 5*time.Second)
}

var errKilled, errInjected = errors.New("the call was killed"), errors.New("the step has failed")

// call is one process's work on the attachment. A panic with errKilled ends it, and only its lock is given back.
func (w *workload) call(work func(*reconcile.Attachment) error) (err error) {
	a := &reconcile.Attachment{Node: w.node}
	defer a.Close()
	require.NoError(w.t, a.LockAndLoad(w.t.Context(), w.key))
	require.NoError(w.t, a.EnterNamespaceOf(a.Record))
	w.steps = nil
	defer func() {
		w.before = nil
		if cause := recover(); cause != nil {
			require.Equal(w.t, errKilled, cause)
			err = errKilled
		}
		w.requireProtected()
	}()
	return work(a)
}

func (w *workload) follow(c config) error {
	return w.call(func(a *reconcile.Attachment) error { return a.Follow(w.t.Context(), c.offer()) })
}

func (w *workload) record() *state.Record {
	r, err := w.node.Dir.Load(w.key)
	require.NoError(w.t, err)
	return r
}

// requireProtected checks that the last step has let go of nothing that the saved record names, or that the device is to carry.
func (w *workload) requireProtected() {
	s := w.ns.State()
	needed := slices.Clone(w.record().Applied.Tunnel.Spec.Protected)
	for _, peer := range s.Device.Peers {
		for _, allowed := range peer.AllowedIPs {
			prefix := netip.MustParsePrefix(allowed.String())
			require.True(w.t, cidr.Set(s.Policy.Protected).ContainsPrefix(prefix), "%s is carried unprotected after %q", prefix, w.steps)
			needed = append(needed, prefix)
		}
	}
	isLost := func(before, after []netip.Prefix) bool {
		lost := cidr.Without(spec.Protection{Protected: before}, spec.Protection{Protected: after})
		return cidr.Set(lost.Protected).Overlaps(cidr.Set(needed))
	}
	require.False(w.t, isLost(w.last.Policy.Protected, s.Policy.Protected), "the kill switch lets go too early, after %q", w.steps)
	require.False(w.t, isLost(w.last.Routes, s.Routes), "the routes let go too early, after %q", w.steps)
	w.last = s
}

// requireRuns checks that the record and the namespace have just that file, and that its server answers.
func (w *workload) requireRuns(c config) {
	w.t.Helper()
	r, s := w.record(), w.ns.State()
	endpoints := []netip.AddrPort{netip.AddrPortFrom(netip.MustParseAddr(c.endpoint), 51820)}
	require.Nil(w.t, r.Pending)
	require.Equal(w.t, c.privateKey().PublicKey().String(), r.Tunnel().Server().PublicKey)
	require.Equal(w.t, c.prefixes(), r.Tunnel().Spec.Protected)
	require.Equal(w.t, c.privateKey(), s.Device.PrivateKey)
	require.Equal(w.t, []netip.Prefix{netip.MustParsePrefix(c.address)}, s.Addresses)
	require.Equal(w.t, c.prefixes(), s.Policy.Protected)
	require.Equal(w.t, c.prefixes(), s.Routes)
	require.Equal(w.t, endpoints, s.Policy.Endpoints)
	require.Equal(w.t, endpoints, w.ns.Send())
}

// atEachStep runs a test on a new workload for each change, and for each step that the change takes when nothing fails.
func atEachStep(t *testing.T, test func(w *workload, next config, number int)) {
	for name, next := range nextConfigs {
		w := newWorkload(t)
		require.NoError(t, w.follow(next))
		require.Contains(t, w.steps, sim.Configure)
		w.requireRuns(next)
		for number, step := range w.steps {
			t.Run(fmt.Sprintf("%s/%d %s", name, number, step), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) { test(newWorkload(t), next, number) })
			})
		}
	}
}

func TestCommitEndsWholeWhenAStepFails(t *testing.T) {
	atEachStep(t, func(w *workload, next config, failing int) {
		var failed sim.Step
		w.before = func(number int, step sim.Step) error {
			if number != failing {
				return nil
			}
			failed = step
			return errInjected
		}
		err := w.follow(next)
		if failed == sim.ReadDevice {
			// A device that cannot be read is taken for dead, and gets its keys from the secret.
			require.NoError(w.t, err)
			w.requireRuns(next)
			return
		}
		require.ErrorIs(w.t, err, errInjected)
		w.requireRuns(firstConfig)
	})
}

func TestCommitIsFinishedOrUndoneAfterAKill(t *testing.T) {
	kill := func(w *workload, next config, at int) {
		w.before = func(number int, _ sim.Step) error {
			if number == at {
				panic(errKilled)
			}
			return nil
		}
		require.ErrorIs(w.t, w.follow(next), errKilled)
	}
	t.Run("the secret stays new", func(t *testing.T) {
		atEachStep(t, func(w *workload, next config, at int) {
			kill(w, next, at)
			require.NoError(w.t, w.follow(next))
			w.requireRuns(next)
		})
	})
	t.Run("the secret is put back", func(t *testing.T) {
		atEachStep(t, func(w *workload, next config, at int) {
			kill(w, next, at)
			require.NoError(w.t, w.follow(firstConfig))
			w.requireRuns(firstConfig)
		})
	})
	t.Run("the store is down", func(t *testing.T) {
		atEachStep(t, func(w *workload, next config, at int) {
			kill(w, next, at)
			key := w.ns.State().Device.PublicKey
			require.NoError(w.t, w.call(func(a *reconcile.Attachment) error { return a.Restore(w.t.Context()) }))
			require.Nil(w.t, w.record().Pending)
			require.Equal(w.t, key.String(), w.record().Tunnel().Server().PublicKey)
			require.Equal(w.t, w.record().Tunnel().Endpoints(), w.ns.Send())
		})
	})
}

func TestCommitTouchesNothingThatIsRight(t *testing.T) {
	w := newWorkload(t)
	require.NoError(t, w.follow(firstConfig))
	require.Subset(t, []sim.Step{sim.ReadDevice, sim.Validate, sim.FilterFrames}, w.steps)
}

func TestCommitGoesBackWhenTheNewServerIsSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorkload(t)
		w.network.Answers = func(endpoint netip.AddrPort, _ string) bool { return endpoint.Addr().String() == firstConfig.endpoint }
		err := w.call(func(a *reconcile.Attachment) error { return establish(t.Context(), a, nextConfigs["everything"]) })
		require.ErrorContains(t, err, "did not answer within 5s")
		w.requireRuns(firstConfig)
	})
}

func TestConditionFollowsTheServerAndTheSecret(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorkload(t)
		conditionAfter := func(seconds int) reconcile.Condition {
			for range seconds {
				w.ns.Send()
				time.Sleep(time.Second)
			}
			c, err := w.node.ConditionOf(w.record())
			require.NoError(t, err)
			return c
		}
		require.True(t, conditionAfter(40).Works())
		w.network.Answers = func(netip.AddrPort, string) bool { return false }
		require.Equal(t, health.Silence, conditionAfter(40).Unanswered)
		w.network.Answers = nil
		require.NoError(t, w.call((*reconcile.Attachment).ForceHandshake))
		require.True(t, conditionAfter(1).Works())

		require.NoError(t, w.call((*reconcile.Attachment).Revoke))
		require.True(t, conditionAfter(0).Revoked)
		require.Empty(t, w.ns.Send())
		require.NoError(t, w.follow(firstConfig))
		w.requireRuns(firstConfig)
	})
}
