package reconcile_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/test/sim"
)

// A provider is one secret, its servers, and a node whose workloads use it.
//
// A file is written "a1x": its name is a, its key is number 1, and its server is x. The server x is at 192.0.2.120, after
// the letter's code. The server N has a name with three addresses, G a name that is gone, and T one that times out.
type provider struct {
	reconcile.Completer
	t       *testing.T
	files   string
	order   spec.Order
	network *sim.Network
	node    reconcile.Node

	mu sync.Mutex
	// dead has the servers that do not answer, and heard those that have been sent anything.
	dead, heard string
	timeouts    int
}

func newProvider(t *testing.T, files string) *provider {
	p := &provider{t: t, files: files, network: new(sim.Network)}
	p.node = reconcile.Node{
		Dir: state.Dir(t.TempDir()), Log: slog.New(slog.DiscardHandler), LockTimeout: time.Minute, OpenDatapath: p.network.Open,
	}
	p.network.Answers = func(endpoint netip.AddrPort, _ string) bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		server := string(endpoint.Addr().As4()[3])
		p.heard += server
		return !strings.Contains(p.dead, server)
	}
	return p
}

func addressOf(server byte) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, server}) }

func (p *provider) LookUp(_ context.Context, server *spec.Server) (spec.Hosts, error) {
	switch host := server.Peers[0].Host; host {
	case "N":
		return spec.Hosts{host: {addressOf('p'), addressOf('q'), addressOf('r')}}, nil
	case "G":
		return nil, fault.New(fault.Unusable, "the name has no address")
	case "T":
		p.mu.Lock()
		defer p.mu.Unlock()
		p.timeouts++
		return nil, fault.New(fault.TryAgain, "the resolver did not answer")
	default:
		return spec.Hosts{host: {netip.MustParseAddr(host)}}, nil
	}
}

func (p *provider) offer() reconcile.Offer {
	routed := []netip.Prefix{netip.MustParsePrefix("10.0.0.0/8")}
	s := &spec.Spec{Link: "wg0", Order: p.order, AllowsSharedKey: true, Protection: spec.Protection{Protected: routed}}
	for file := range strings.FieldsSeq(p.files) {
		key := wgtypes.Key{1: file[1]}
		host := addressOf(file[2]).String()
		if strings.ContainsAny(file[2:], "NGT") {
			host = file[2:]
		}
		s.Servers = append(s.Servers, spec.Server{
			Name: file[:1], PrivateKey: secret.NewValue(key.String()), PublicKey: key.PublicKey().String(),
			Addresses: []netip.Prefix{netip.MustParsePrefix("10.9.0.2/32")}, Routed: routed,
			Peers: []spec.Peer{{PublicKey: wgtypes.Key{2: file[2]}.String(), Host: host, Port: 51820, AllowedIPs: routed}},
		})
	}
	return reconcile.Offer{Completer: p, Wanted: reconcile.Wanted{
		Inputs: state.Inputs{Secret: new(state.Secret)}, Proposal: &spec.Proposal{Spec: s, Server: s.Servers[0].Name}, Engine: spec.EngineKernel,
	}}
}

// add is an ADD. The attachment stays locked until the test ends.
func (p *provider) add(offer reconcile.Offer, wait time.Duration) (*reconcile.Attachment, error) {
	ns := p.network.NewNamespace()
	key := state.Key{Network: "net", ContainerID: fmt.Sprint("workload-", ns.Ref.ID.Cookie), IfName: "eth0"}
	a := &reconcile.Attachment{Node: p.node, Record: &state.Record{Attachment: state.Attachment{Key: key, Phase: state.Adding, NetNS: ns.Ref}}}
	p.t.Cleanup(a.Close)
	var err error
	if a.Entry, err = a.Dir.Create(p.t.Context(), key); err != nil {
		return nil, err
	}
	if err := a.EnterNamespaceOf(a.Record); err != nil {
		return nil, err
	}
	if offer, err = a.Select(p.t.Context(), offer); err != nil {
		return nil, err
	}
	return a, a.Establish(p.t.Context(), offer, wait)
}

func (p *provider) mustAdd() *reconcile.Attachment {
	a, err := p.add(p.offer(), 0)
	require.NoError(p.t, err)
	return a
}

func (p *provider) search(ctx context.Context, a *reconcile.Attachment) *reconcile.Candidate {
	return a.Search(ctx, p.offer(), 0)
}

// placeOf returns the file and the server that a workload is on, as in "ax".
func placeOf(a *reconcile.Attachment) string {
	t := a.Record.Tunnel()
	return t.Choices.Server + string(t.Endpoints()[0].Addr().As4()[3])
}

func inBubble(t *testing.T, name string, f func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, f) })
}

func TestEachADDPicksAServer(t *testing.T) {
	tests := []struct {
		name, files, dead string
		order             spec.Order
		wait              time.Duration
		// places has one for each ADD in turn.
		places string
	}{
		{name: "by name", files: "a1x b2y c3z", places: "ax by cz"},
		{name: "a key of its own before a shared one", files: "a1x b1y c2x", places: "ax cx by"},
		{name: "one server in two files", files: "a1x b1x c1y", places: "ax cy"},
		{name: "a rolling update overlaps", files: "a1x b1y", places: "ax by ax"},
		{name: "a name that is gone", files: "a1G b2y", places: "by"},
		{name: "a resolver that is down", files: "a1T b2T c3N d4x", places: "dx"},
		{name: "no wait", files: "a1x b2y", dead: "x", places: "ax"},
		{name: "wait goes through addresses and servers", files: "a1N b2y", dead: "pqr", wait: 10 * time.Second, places: "by"},
		{name: "wait finds another address", files: "a1N b2y", dead: "p", wait: 10 * time.Second, places: "aq"},
		{name: "the fastest answers", files: "a1x b2y c3z", dead: "xy", order: spec.OrderFastest, places: "cz"},
		{name: "the fastest is taken", files: "a1x b1y", dead: "x", order: spec.OrderFastest, places: "by ax"},
		{name: "none is fastest", files: "a1x b2y", dead: "xy", order: spec.OrderFastest, places: "ax"},
	}
	for _, tt := range tests {
		inBubble(t, tt.name, func(t *testing.T) {
			p := newProvider(t, tt.files)
			p.dead, p.order = tt.dead, tt.order
			for want := range strings.FieldsSeq(tt.places) {
				a, err := p.add(p.offer(), tt.wait)
				require.NoError(t, err)
				assert.Equal(t, want, placeOf(a))
			}
			assert.LessOrEqual(t, p.timeouts, 1)
		})
	}
}

func TestADDsSideBySideGetServersOfTheirOwn(t *testing.T) {
	for _, order := range []spec.Order{spec.OrderName, spec.OrderRandom, spec.OrderFastest} {
		inBubble(t, "order="+string(order), func(t *testing.T) {
			p := newProvider(t, "a1s b1t c1u d1v e1w f1x g1y h1z")
			p.order = order
			places := make([]string, 8)
			var adds sync.WaitGroup
			for i := range places {
				adds.Go(func() {
					if a, err := p.add(p.offer(), 0); assert.NoError(t, err) {
						places[i] = placeOf(a)
					}
				})
			}
			adds.Wait()
			assert.ElementsMatch(t, strings.Fields("as bt cu dv ew fx gy hz"), places)
		})
	}
}

func TestADDRefusesASharedKeyUntilItsHolderHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProvider(t, "a1x")
		holder := p.mustAdd()
		offer := p.offer()
		offer.Proposal.Spec.AllowsSharedKey = false
		holder.Datapath.(*sim.Namespace).Delete()
		holder, err := p.add(offer, 0)
		require.NoError(t, err)
		_, err = p.add(offer, 0)
		require.ErrorContains(t, err, "in use by "+holder.Record.ContainerID)
	})
}

func TestFailOverTakesOneStep(t *testing.T) {
	tests := []struct {
		name, files, unrouted string
		neighbours            int
		// places has one for each step in turn, and "-" where there is none.
		places string
	}{
		{name: "round the servers", files: "a1x b2y c3z", places: "by cz ax"},
		{name: "nowhere to go", files: "a1x", places: "-"},
		{name: "addresses before servers", files: "a1N b2y", places: "aq ar by ap"},
		{name: "round the addresses", files: "a1N", places: "aq ar ap aq"},
		{name: "an address without a route", files: "a1N b2y", unrouted: "q", places: "ar by"},
		{name: "past a neighbour", files: "a1x b2y c3z", neighbours: 1, places: "cz ax"},
		{name: "every other is taken", files: "a1x b1y", neighbours: 1, places: "-"},
		{name: "its own key is as good as a free one", files: "a1x b1y c1z d2w e3v", neighbours: 3, places: "cz ax"},
	}
	for _, tt := range tests {
		inBubble(t, tt.name, func(t *testing.T) {
			p := newProvider(t, tt.files)
			p.network.Routed = func(addr netip.Addr) bool { return string(addr.As4()[3]) != tt.unrouted }
			a := p.mustAdd()
			for range tt.neighbours {
				p.mustAdd()
			}
			for want := range strings.FieldsSeq(tt.places) {
				err := a.FailOver(t.Context(), p.offer(), a.Path(), "a test")
				if want == "-" {
					require.ErrorIs(t, err, reconcile.ErrNoOtherServer)
					continue
				}
				require.NoError(t, err)
				assert.Equal(t, want, placeOf(a))
			}
		})
	}
}

func TestSearchFindsAServerThatAnswers(t *testing.T) {
	tests := []struct {
		name, files, dead string
		neighbours        int
		cause             health.Cause
		// places has one for each failover in turn, and heard the servers that the first search has probed.
		places, heard string
	}{
		{name: "the next is enough", files: "a1x b2y c3z", places: "by", heard: "y"},
		{name: "past dead ones", files: "a1x b2y c3z d4w", dead: "yz", places: "dw", heard: "yzw"},
		{name: "all are dead", files: "a1x b2y c3z", dead: "yz", places: "-", heard: "yz"},
		{name: "other addresses first, and tried ones last", files: "a1N b2y", places: "aq ar ap", heard: "q"},
		{name: "no probe where a neighbour has the key", files: "a1x b1y c1z", neighbours: 1, places: "cz", heard: "z"},
		{name: "a shared key last", files: "a1x b2y c2z d3w e4v", neighbours: 2, dead: "v", places: "cz", heard: "vz"},
		{name: "a blackholed one last", files: "a1x b2y c3z", cause: health.ProbeFails, places: "by cz ax by", heard: "y"},
	}
	for _, tt := range tests {
		inBubble(t, tt.name, func(t *testing.T) {
			p := newProvider(t, tt.files)
			a := p.mustAdd()
			for range tt.neighbours {
				p.mustAdd()
			}
			p.dead, p.heard = tt.dead, ""
			for i, want := range strings.Fields(tt.places) {
				found := p.search(t.Context(), a)
				if i == 0 {
					assert.Equal(t, tt.heard, p.heard)
				}
				if want == "-" {
					assert.Nil(t, found)
					continue
				}
				require.NotNil(t, found)
				require.NoError(t, a.FailOverTo(t.Context(), found, tt.cause, time.Second))
				found.Release()
				found.Release()
				assert.Equal(t, want, placeOf(a))
			}
		})
	}
}

func TestCandidateKeepsOthersFromItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProvider(t, "a1x b2x c3y")
		first, second := p.mustAdd(), p.mustAdd()
		found := p.search(t.Context(), first)
		require.NotNil(t, found)
		p.heard = ""
		require.NoError(t, first.Restore(t.Context()), "a commit gives up no claim of a search")
		assert.Nil(t, p.search(t.Context(), second))
		require.ErrorIs(t, second.FailOver(t.Context(), p.offer(), second.Path(), "a test"), reconcile.ErrNoOtherServer)
		assert.NotContains(t, p.heard, "y")

		time.AfterFunc(time.Second, found.Release)
		found = p.search(t.Context(), second)
		require.NotNil(t, found, "a search waits a little")
		defer found.Release()

		// This ADD has no choice, and the search gives way to it.
		p.files = "c3y"
		p.mustAdd()
		require.ErrorIs(t, second.FailOverTo(t.Context(), found, health.Silence, time.Second), reconcile.ErrNoOtherServer)
	})
}

func TestCandidateDoesNotKeepItsOwnWorkloadFromItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProvider(t, "a1x b2x")
		a := p.mustAdd()
		found := p.search(t.Context(), a)
		require.NotNil(t, found)
		defer found.Release()
		require.NoError(t, a.FailOver(t.Context(), p.offer(), a.Path(), "sync --next"))
	})
}

func TestSearchesSideBySideFindKeysOfTheirOwn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newProvider(t, "a1x b2x c3x d4y e5y f6y")
		replicas := []*reconcile.Attachment{p.mustAdd(), p.mustAdd(), p.mustAdd()}
		p.dead = "x"
		var searches sync.WaitGroup
		found := make([]*reconcile.Candidate, len(replicas))
		began := time.Now()
		for i, a := range replicas {
			searches.Go(func() { found[i] = p.search(t.Context(), a) })
		}
		searches.Wait()
		assert.Less(t, time.Since(began), 100*time.Millisecond, "none waits for the key that another has found")
		var places []string
		for i, a := range replicas {
			require.NoError(t, a.FailOverTo(t.Context(), found[i], health.Silence, time.Second))
			found[i].Release()
			places = append(places, placeOf(a))
		}
		slices.Sort(places)
		assert.Equal(t, []string{"dy", "ey", "fy"}, places)
	})
}

func TestAbandonedSearchLeavesNoClaim(t *testing.T) {
	for _, after := range []time.Duration{0, 5 * time.Millisecond, 25 * time.Millisecond, 100 * time.Millisecond} {
		inBubble(t, after.String(), func(t *testing.T) {
			p := newProvider(t, "a1x b2y c3z")
			a := p.mustAdd()
			p.dead, p.order = "y", spec.OrderFastest
			ctx, cancel := context.WithTimeout(t.Context(), after)
			defer cancel()
			began := time.Now()
			assert.Nil(t, p.search(ctx, a))
			p.order = spec.OrderName
			assert.Equal(t, "by", placeOf(p.mustAdd()))
			assert.Equal(t, "cz", placeOf(p.mustAdd()))
			assert.Equal(t, after, time.Since(began), "neither the search nor an ADD has waited")
		})
	}
}
