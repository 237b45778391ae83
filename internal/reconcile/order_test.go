package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

func numbered(count int) []spec.Server {
	servers := make([]spec.Server, count)
	for i := range servers {
		servers[i] = spec.Server{
			Name: fmt.Sprintf("%04d", i), PrivateKey: secret.NewValue("set"), Protects: spec.Protection{Protected: []netip.Prefix{spec.AllIPv4}},
		}
	}
	return servers
}

// ranked has the servers a to e. The private keys are only there or not.
func ranked(change func(*ranking)) ranking {
	r := ranking{spec: new(spec.Spec), isShared: func(string) bool { return false }}
	for _, name := range strings.Fields("a b c d e") {
		r.spec.Servers = append(r.spec.Servers, spec.Server{
			Name: name, PublicKey: "key-" + name, PrivateKey: secret.NewValue("set"), Peers: []spec.Peer{{Host: "192.0.2.1"}},
		})
	}
	change(&r)
	return r
}

func sharing(keys ...string) func(string) bool {
	return func(key string) bool { return slices.Contains(keys, key) }
}

func namesOf(servers []spec.Server) (names string) {
	for _, server := range servers {
		names += server.Name
	}
	return names
}

func TestRankingOrdersServers(t *testing.T) {
	tests := []struct {
		name   string
		change func(*ranking)
		// round has the three ranks, between bars.
		servers, round string
	}{
		{"a first tunnel", func(*ranking) {}, "abcde", "abcde||"},
		{"from the present one on", func(r *ranking) { r.present = "c" }, "deab", "deab||"},
		{"the present one is gone", func(r *ranking) { r.present = "cc" }, "deabc", "deabc||"},
		{"shared keys last", func(r *ranking) { r.isShared = sharing("key-a", "key-c") }, "bdeac", "bde|ac|"},
		{"blackholed after shared", func(r *ranking) {
			r.isShared = sharing("key-b", "key-d")
			r.blackholed = []string{"d", "a"}
		}, "cebad", "ce|b|da"},
		{"no key at hand", func(r *ranking) { r.spec.Servers[1].PrivateKey = secret.Value{} }, "acde", "acde||"},
		{"a ticket needs no key", func(r *ranking) {
			r.spec.Servers[1].PrivateKey = secret.Value{}
			r.spec.Servers[1].Ticket.Token = secret.NewValue("set")
		}, "abcde", "abcde||"},
		{"a name may have other addresses", func(r *ranking) {
			r.present = "c"
			r.spec.Servers[2].Peers[0].Host = "vpn.example"
		}, "deab", "cdeab||"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			r := ranked(tt.change)
			assert.Equal(t, tt.servers, namesOf(slices.Collect(r.servers())))
			round := r.round(0)
			assert.Equal(t, tt.round, namesOf(round[0])+"|"+namesOf(round[1])+"|"+namesOf(round[2]))
		})
	}
}

func TestRandomOrderKeepsTheRanks(t *testing.T) {
	r := ranked(func(r *ranking) {
		r.spec.Order = spec.OrderRandom
		r.present = "a"
		r.isShared = sharing("key-b")
	})
	seen := map[string]bool{}
	for range 500 {
		seen[namesOf(slices.Collect(r.servers()))] = true
	}
	assert.Equal(t, strings.Fields("cdeb cedb dceb decb ecdb edcb"), slices.Sorted(maps.Keys(seen)))
	assert.Equal(t, "abcde", namesOf(r.spec.Servers), "the spec is not changed")
}

func TestRankingAsksOnlyAboutTheKeysThatItReaches(t *testing.T) {
	var asked []string
	r := ranked(func(r *ranking) {
		r.isShared = func(key string) bool { asked = append(asked, key); return key == "key-a" }
	})
	for range r.servers() {
		break
	}
	assert.Equal(t, []string{"key-a", "key-b"}, asked)
}

func TestRoundsReachEveryServer(t *testing.T) {
	for order, perRound := range map[spec.Order]int{spec.OrderName: serversPerRound, spec.OrderFastest: fastestOf} {
		for _, count := range []int{0, 1, 16, 17, 33, 500} {
			r := ranked(func(r *ranking) { r.spec = &spec.Spec{Order: order, Servers: numbered(count)} })
			probed := map[string]bool{}
			for number := range count/perRound + 1 {
				some := r.round(number)[rankOwnKey]
				assert.LessOrEqual(t, len(some), perRound)
				for _, server := range some {
					probed[server.Name] = true
				}
			}
			assert.Len(t, probed, count)
		}
	}
}

func TestRaceChoosesOneAndReleasesTheOthers(t *testing.T) {
	const ms = time.Millisecond
	// A target answers after its look-up and its round trip. Without a round trip it fails after the look-up.
	type target struct{ lookUp, roundTrip time.Duration }
	const refused = 3 * ms
	dead := target{lookUp: probeTimeout}
	tests := []struct {
		name       string
		pace       pace
		targets    []target
		cancel     time.Duration
		best, took time.Duration
		started    int
	}{
		{name: "nothing to try", pace: firstToAnswer},
		{name: "the first is enough", pace: firstToAnswer, targets: []target{{0, 10 * ms}, {0, ms}}, best: 10 * ms, took: 10 * ms, started: 1},
		{name: "a head start", pace: firstToAnswer, targets: []target{dead, dead, {0, 5 * ms}, {0, ms}}, best: 5 * ms, took: 45 * ms, started: 3},
		{name: "a failure ends a head start", pace: firstToAnswer, targets: []target{{ms, 0}, {0, 5 * ms}}, best: 5 * ms, took: 6 * ms, started: 2},
		{name: "one is refused", pace: firstToAnswer, targets: []target{{0, refused}, {0, 5 * ms}}, best: 5 * ms, took: 8 * ms, started: 2},
		{name: "all are dead", pace: firstToAnswer, targets: []target{dead, dead}, took: probeTimeout + 20*ms, started: 2},
		{name: "given up", pace: firstToAnswer, targets: []target{dead, dead, dead}, cancel: 30 * ms, took: 30 * ms, started: 2},
		{
			name: "by the round trip", pace: shortestRoundTrip, targets: []target{{0, 40 * ms}, {100 * ms, 10 * ms}, dead, {50 * ms, refused}, {0, 60 * ms}},
			best: 10 * ms, took: 190 * ms, started: 5,
		},
		{name: "too late", pace: shortestRoundTrip, targets: []target{{0, 40 * ms}, {200 * ms, ms}}, best: 40 * ms, took: 190 * ms, started: 2},
		{name: "the grace always passes", pace: shortestRoundTrip, targets: []target{{0, ms}}, best: ms, took: 151 * ms, started: 1},
		{name: "given up with an answer", pace: shortestRoundTrip, targets: []target{{0, ms}}, cancel: 30 * ms, took: 30 * ms, started: 1},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var started, held atomic.Int32
				try := func(ctx context.Context, target target) *Candidate {
					started.Add(1)
					select {
					case <-ctx.Done():
						return nil
					case <-time.After(target.lookUp + target.roundTrip):
					}
					if target.roundTrip == 0 {
						return nil
					}
					held.Add(1)
					return &Candidate{RoundTrip: target.roundTrip, Release: func() { held.Add(-1) }}
				}
				ctx, cancel := context.WithTimeout(t.Context(), cmp.Or(tt.cancel, time.Hour))
				defer cancel()
				began := time.Now()
				best := race(ctx, tt.pace, tt.targets, try, func(c *Candidate) bool { return c.RoundTrip != refused })
				assert.Equal(t, tt.took, time.Since(began))
				assert.EqualValues(t, tt.started, started.Load())
				assert.Equal(t, tt.best, cmp.Or(best, new(Candidate)).RoundTrip)
				if best != nil {
					best.Release()
				}
				assert.Zero(t, held.Load())
			})
		})
	}
}

func TestAbridgedKeepsWhatProtectsMore(t *testing.T) {
	servers := numbered(100)
	servers[50].Protects = everything
	servers[60].Ticket.ID = "ticket"
	short := abridged(&spec.Spec{Servers: servers}, "0090")
	assert.Len(t, short.Servers, 1+spareServers+2)
	assert.Equal(t, 100, short.ServerCount())
	for _, name := range []string{"0090", "0006", "0050", "0060"} {
		assert.NotNil(t, short.Server(name), name)
	}
	// A record does not say what its servers protect.
	for i := range short.Servers {
		short.Servers[i].Protects = spec.Protection{}
	}
	assert.Equal(t, short, abridged(short, "0050"))
}

// allRouted is a datapath with a route to every address.
type allRouted struct{ Datapath }

func (allRouted) IsRouted(netip.Addr) bool { return true }

func TestPeerWithoutAnotherAddressKeepsItsOwn(t *testing.T) {
	hosts := spec.Hosts{"one": {first4, second4}, "two": {first4}}
	p := picker{Attachment: &Attachment{Datapath: allRouted{}}}
	p.ranking = ranked(func(r *ranking) { r.present, r.inUse = "a", []netip.Addr{first4} })
	p.offer.Proposal = &spec.Proposal{Server: "a", Hosts: hosts}
	next, isUntried := p.otherAddresses(t.Context())
	assert.Equal(t, spec.Hosts{"one": {second4}, "two": {first4}}, next)
	assert.True(t, isUntried)
	assert.Len(t, hosts["one"], 2, "the offer is not changed")
}
