package agent

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
	"github.com/keybridge-cni/keybridge/test/sim"
)

// This file is a node without a network, for testing/synctest. The controllers, package reconcile and the state folder are real.
//
//	workloads ── test/sim ──► gateways 192.0.2.1 and .2, each with two replicas
//	                     └──► the plain servers 192.0.2.3 and .4

const (
	never = 1000 * time.Hour

	mainAt, standbyAt = "192.0.2.1", "192.0.2.2"
	firstAt, secondAt = "192.0.2.3", "192.0.2.4"
	lookup            = `{"gateways": ["192.0.2.1:51820", "192.0.2.2:51820"]}`
)

type world struct {
	t       *testing.T
	dir     state.Dir
	network *sim.Network
	agent   *Agent
	ctx     context.Context
	stop    func()
	// background counts the goroutines of the test's own.
	background sync.WaitGroup

	// storeDelay is how long each request to the store takes. storeRequests counts the agent's that are under way.
	storeDelay                       atomic.Int64
	storeRequests, mostStoreRequests atomic.Int32

	mu          sync.Mutex
	random      *rand.Rand
	keyLifetime uint32
	servers     map[string]*server
	workloads   map[state.Key]*workload
	log         strings.Builder
}

// A server is a plain one, which knows every key, or a gateway.
type server struct {
	isDown bool
	// replicas is nil for a plain server. The first one serves.
	replicas []*replica
	// lateRequests is how many of the next enrolments arrive only after their node has given them up.
	lateRequests int
	// heard has the keys for which the server knows where to send.
	heard map[string]bool
}

type replica struct {
	epoch  string
	leases map[string]*gatewayLease
}

type gatewayLease struct {
	key     enrol.Key
	counter enrol.Counter
}

type workload struct {
	key    state.Key
	ns     *sim.Namespace
	isBusy bool
	// onPacket is set while the agent waits for the next packet.
	onPacket func()
}

// newWorld has to be called inside a bubble, and the test must end with [world.end]. No resync runs unless the test asks for one.
func newWorld(t *testing.T, seed uint64, concurrency int) *world {
	w := &world{
		t: t, dir: state.Dir(t.TempDir()), random: rand.New(rand.NewPCG(seed, 0)), keyLifetime: 86400,
		servers: map[string]*server{}, workloads: map[state.Key]*workload{},
	}
	w.network = &sim.Network{Answers: w.answers}
	for _, at := range []string{mainAt, standbyAt, firstAt, secondAt} {
		w.servers[at] = &server{heard: map[string]bool{}}
	}
	for _, at := range []string{mainAt, standbyAt} {
		w.servers[at].replicas = []*replica{{"a", map[string]*gatewayLease{}}, {"b", map[string]*gatewayLease{}}}
	}
	nothing := func(context.Context) []Outcome { return nil }
	w.agent = &Agent{Syncer: w.newSyncer(concurrency, true), Interval: 5 * time.Minute, Collect: nothing, openNamespace: w.openNamespace}
	require.NoError(t, w.agent.begin())
	w.ctx, w.stop = context.WithCancel(t.Context())
	w.background.Go(w.tick)
	return w
}

func (w *world) end() {
	w.stop()
	w.background.Wait()
	w.agent.controllers.Wait()
	w.agent.announcement.Close()
	time.Sleep(time.Minute) // Requests that were given up still arrive.
	if w.t.Failed() {
		w.t.Log(w.log.String())
	}
}

func (w *world) Write(line []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.log.Write(line)
}

func (w *world) locked(f func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	f()
}

func (w *world) intN(n int) (i int) {
	w.locked(func() { i = w.random.IntN(n) })
	return i
}

// newSyncer returns that of the agent, or of a keybridgectl sync.
func (w *world) newSyncer(concurrency int, isAgent bool) *Syncer {
	s := &Syncer{
		Dir: w.dir, Log: slog.New(slog.NewTextHandler(w, nil)), Concurrency: concurrency, gatewayClient: w, openDatapath: w.network.Open,
	}
	c, err := s.client(&state.Secret{Lookup: compact(lookup)})
	require.NoError(w.t, err)
	c.Store = slowStore{world: w, isCounted: isAgent}
	return s
}

func compact(text string) json.RawMessage { return json.RawMessage(strings.ReplaceAll(text, " ", "")) }

// tick stands in for inotify, and for the programs of the busy workloads.
func (w *world) tick() {
	stamps := map[state.Key]state.Stamp{}
	for sleep(w.ctx, 100*time.Millisecond) {
		for _, load := range w.allWorkloads() {
			if _, isKnown := stamps[load.key]; !isKnown {
				stamps[load.key] = state.Stamp{}
			}
			if load.isBusy {
				w.send(load)
			}
		}
		for key, before := range stamps {
			stamps[key] = w.dir.Stamp(key)
			if stamps[key] != before {
				w.agent.post(w.ctx, key, func(e *events) { e.recordChanged = true })
			}
		}
	}
}

func (w *world) allWorkloads() (all []*workload) {
	w.locked(func() {
		all = slices.SortedFunc(maps.Values(w.workloads), func(a, b *workload) int { return strings.Compare(a.key.ContainerID, b.key.ContainerID) })
	})
	return all
}

// send returns the address of the server that has answered, or nothing.
func (w *world) send(load *workload) string {
	var onPacket func()
	w.locked(func() { onPacket, load.onPacket = load.onPacket, nil })
	answered := load.ns.Send()
	if onPacket != nil {
		onPacket()
	}
	if len(answered) == 0 {
		return ""
	}
	return answered[0].Addr().String()
}

// add does what ADD does, for one of the secrets of [slowStore.Fetch]. It returns nil if that fails.
func (w *world) add(name, secretName string, isBusy bool) *workload {
	load := &workload{key: state.Key{Network: "net", ContainerID: name, IfName: "eth0"}, ns: w.network.NewNamespace(), isBusy: isBusy}
	s := w.newSyncer(1, false)
	a := s.attachment(load.key)
	defer a.Close()
	a.Record = &state.Record{Attachment: state.Attachment{Key: load.key, Phase: state.Adding, NetNS: load.ns.Ref}}
	wanted := &state.Secret{Ref: store.Ref{Name: secretName}, Lookup: compact(lookup)}
	wanted.Workload = name
	f := s.fetch(w.ctx, &state.Record{Applied: &state.Revision{
		Inputs: state.Inputs{Secret: wanted}, Tunnel: &spec.Tunnel{Spec: &spec.Spec{Link: "wg0"}},
	}}, time.Second)
	if f.err != nil {
		return nil
	}
	f.offer.Engine = spec.EngineKernel
	var err error
	a.Entry, err = w.dir.Create(w.ctx, load.key)
	require.NoError(w.t, err)
	require.NoError(w.t, a.EnterNamespaceOf(a.Record))
	offer, err := a.Select(w.ctx, f.offer)
	if err == nil {
		err = a.Establish(w.ctx, offer, 0)
	}
	if err != nil {
		require.NoError(w.t, a.Entry.Remove(w.ctx, func(bool) error { return nil }))
		return nil
	}
	w.locked(func() { w.workloads[load.key] = load })
	return load
}

func (w *world) del(load *workload) {
	a := w.newSyncer(1, false).attachment(load.key)
	defer a.Close()
	require.NoError(w.t, a.LockAndLoad(w.ctx, load.key), "a DEL has waited too long")
	require.NoError(w.t, a.Entry.Remove(w.ctx, func(bool) error { return nil }))
	load.ns.Delete()
	w.locked(func() { delete(w.workloads, load.key) })
}

// takeOver has a gateway's other replica serve. That has the leases of its last turn, and no session.
func (w *world) takeOver(at string) {
	w.locked(func() {
		s := w.servers[at]
		slices.Reverse(s.replicas)
		s.replicas[0].epoch += "'"
		clear(s.heard)
	})
}

func (w *world) setDown(at string, isDown bool) { w.locked(func() { w.servers[at].isDown = isDown }) }

// isReachable reports whether the far side could reach a workload without a packet from it.
func (w *world) isReachable(load *workload) (isReachable bool) {
	device := load.ns.State().Device
	w.locked(func() {
		s := w.servers[device.Peers[0].Endpoint.IP.String()]
		isReachable = s.knows(device.PublicKey.String()) && s.heard[device.PublicKey.String()]
	})
	return isReachable
}

func (s *server) knows(publicKey string) bool {
	if s.isDown || s.replicas == nil {
		return !s.isDown
	}
	for _, lease := range s.replicas[0].leases {
		if lease.key.String() == publicKey {
			return true
		}
	}
	return false
}

func (w *world) answers(endpoint netip.AddrPort, publicKey string) (answers bool) {
	w.locked(func() {
		s := w.servers[endpoint.Addr().String()]
		answers = s.knows(publicKey)
		s.heard[publicKey] = s.heard[publicKey] || answers
	})
	return answers
}

var errSilent = fault.New(fault.TryAgain, "no answer in time")

// reach waits for a request's way to a gateway, or until its deadline if that is down.
func (w *world) reach(ctx context.Context, at string) error {
	isUp := sleep(ctx, time.Duration(1+w.intN(30))*time.Millisecond)
	w.locked(func() { isUp = isUp && !w.servers[at].isDown })
	if !isUp {
		<-ctx.Done()
		return errSilent
	}
	return nil
}

// Version implements [enrol.Client]. The world's gateways keep their configuration.
func (w *world) Version(ctx context.Context, at wgconf.Endpoint, _ enrol.Version) (version enrol.Version, err error) {
	err = w.reach(ctx, at.Host)
	w.locked(func() { version.Epoch = w.servers[at.Host].replicas[0].epoch })
	return version, err
}

// Send implements [enrol.Client].
func (w *world) Send(ctx context.Context, ticket wgconf.Ticket, request enrol.Request) (*enrol.Grant, error) {
	at := ticket.Endpoint.Host
	if err := w.reach(ctx, at); err != nil {
		return nil, err
	}
	isLate := false
	w.locked(func() {
		isLate = w.servers[at].lateRequests > 0
		w.servers[at].lateRequests = max(0, w.servers[at].lateRequests-1)
	})
	if !isLate {
		return w.enter(at, request)
	}
	time.AfterFunc(time.Duration(3+w.intN(30))*time.Second, func() { _, _ = w.enter(at, request) })
	<-ctx.Done()
	return nil, errSilent
}

func (w *world) enter(at string, request enrol.Request) (*enrol.Grant, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	leases := w.servers[at].replicas[0].leases
	if leases[request.Lease] == nil {
		leases[request.Lease] = new(gatewayLease)
	}
	if err := leases[request.Lease].counter.Advance(request.Counter); err != nil {
		return nil, err
	}
	leases[request.Lease].key = request.PublicKey
	return &enrol.Grant{
		PublicKey: enrol.Key(keyOf(at)), Keepalive: 25, KeyLifetime: w.keyLifetime,
		Addresses: []netip.Prefix{netip.MustParsePrefix("10.78.0.2/16")}, AllowedIPs: []netip.Prefix{spec.AllIPv4},
	}, nil
}

func keyOf(name string) wgtypes.Key { return sha256.Sum256([]byte(name)) }

// A slowStore has the secrets "ticket", "tickets" and "files". In the last, each workload has a key of its own for each server.
type slowStore struct {
	store.Store
	*world
	isCounted bool
}

func (slowStore) Close(context.Context) {}

func (s slowStore) Fetch(ctx context.Context, ref store.Ref) (store.Item, error) {
	if s.isCounted {
		running := s.storeRequests.Add(1)
		defer s.storeRequests.Add(-1)
		s.locked(func() { s.mostStoreRequests.Store(max(running, s.mostStoreRequests.Load())) })
	}
	if !sleep(ctx, time.Millisecond+time.Duration(s.storeDelay.Load())) {
		return store.Item{}, errSilent
	}
	ticket := func(at string) string {
		return wgconf.Ticket{
			Endpoint: wgconf.Endpoint{Host: at, Port: 51820}, Fingerprint: keyOf(at).String(), Token: secret.NewValue(keyOf("token " + at).String()),
		}.Text().Reveal()
	}
	file := func(at string) string {
		return fmt.Sprintf("[Interface]\nPrivateKey = %s\nAddress = 10.9.0.2/32\n[Peer]\nPublicKey = %s\nAllowedIPs = 0.0.0.0/0\nEndpoint = %s:51820\n",
			keyOf(ref.Workload+at), keyOf(at), at)
	}
	return store.NewItem(map[string]map[string]string{
		"ticket":  {"1.conf": ticket(mainAt)},
		"tickets": {"1.conf": ticket(mainAt), "2.conf": ticket(standbyAt)},
		"files":   {"1.conf": file(firstAt), "2.conf": file(secondAt)},
	}[ref.Name], "1")
}

// A simNamespace is a [namespace].
type simNamespace struct {
	*world
	load  *workload
	inbox *inbox
}

func (w *world) openNamespace(r *state.Record, in *inbox) (namespace, error) {
	n := simNamespace{world: w, inbox: in}
	w.locked(func() { n.load = w.workloads[r.Key] })
	if n.load == nil {
		return nil, netns.ErrGone
	}
	return n, nil
}

func (n simNamespace) exists() bool {
	_, err := n.network.Open(n.load.ns.Ref)
	return err == nil
}

func (n simNamespace) poll(t *spec.Tunnel) ([]firewall.Traffic, error) {
	return n.load.ns.Traffic(t.Endpoints())
}

func (n simNamespace) awaitPacket(string) (stop func(), err error) {
	n.locked(func() { n.load.onPacket = func() { n.inbox.post(func(e *events) { e.packetPassed = true }) } })
	return func() { n.locked(func() { n.load.onPacket = nil }) }, nil
}

func (simNamespace) close() {}
