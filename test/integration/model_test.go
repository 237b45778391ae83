package integration

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// The model test takes random steps, each a call, two calls at once or a fault, while every workload sends to
// every destination and most of the time the agent runs. It holds three promises:
//
//   - A destination that has been tunnelled never goes in clear until sync --allow-narrower, or the bypass of an ADD that may
//     succeed, has given it up.
//   - A call that fails changes nothing.
//   - Once the faults stop, one sync makes every tunnel work.
//
// The seed fixes what is drawn. Where a kill lands is up to the scheduler, and later steps depend on that.

const stepsPerRecess = 60

type model struct {
	*lab.Lab
	random  *rand.Rand
	network *lab.Network
	spare   *lab.Gateway
	gateway *lab.TicketGateway
	slots   []*slot
	// took is how long each verb last ran, and ends has the way to end each fault that lasts.
	took  map[string]time.Duration
	ends  map[string]func()
	trace []string

	mu     sync.Mutex
	counts map[string]int
	leaks  []string
}

func envInt(t *testing.T, name string, fallback int) int {
	t.Helper()
	n, err := strconv.Atoi(cmp.Or(os.Getenv(name), strconv.Itoa(fallback)))
	require.NoError(t, err, name)
	return n
}

// TestTunnelModel takes many more steps under make soak.
func TestTunnelModel(t *testing.T) {
	t.Parallel()
	steps := envInt(t, "KEYBRIDGE_MODEL_STEPS", 300)
	labs := envInt(t, "KEYBRIDGE_MODEL_LABS", 1)
	first := envInt(t, "KEYBRIDGE_MODEL_SEED", 1)
	for seed := first; seed < first+labs; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { runModel(t, uint64(seed), steps/labs) })
	}
}

func runModel(t *testing.T, seed uint64, steps int) {
	m := newModel(newLab(t), seed)
	t.Cleanup(func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		t.Log(m.counts)
		if t.Failed() {
			printed := m.Printed()
			t.Logf("the last steps:\n%s", strings.Join(m.trace[max(0, len(m.trace)-2*stepsPerRecess):], "\n"))
			t.Logf("the last output:\n%s", printed[max(0, len(printed)-8000):])
		}
	})
	for step := 1; step <= steps; step++ {
		m.step()
		if step%stepsPerRecess == 0 || step == steps {
			m.recess()
		}
		m.mu.Lock()
		leaks := m.leaks
		m.mu.Unlock()
		require.Empty(t, leaks[:min(len(leaks), 3)], "in clear, by step %d", step)
	}
	for _, s := range m.slots {
		m.remove(s)
	}
	m.endFaults()
	require.NoError(t, m.network.GC())
	m.RequireClean()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, happened := range []string{"killed", "failed ADDs compared", "promised, arrived through the tunnel", "not promised, arrived in clear"} {
		assert.Positive(t, m.counts[happened], happened)
	}
}

func newModel(l *lab.Lab, seed uint64) *model {
	m := &model{
		Lab: l, random: rand.New(rand.NewPCG(seed, 10)), spare: l.NewGateway(),
		took: map[string]time.Duration{}, ends: map[string]func(){}, counts: map[string]int{},
	}
	m.gateway = l.NewTicketGateway().Start()
	m.network = l.Network(JSON{"logLevel": "warn"}, allowAll, lab.Listed(m.gateway))
	mountState(l, 0)
	require.NoError(l, unix.Mount("tmpfs", l.Path("state"), "tmpfs", unix.MS_REMOUNT, "size=256k"))
	storeDead(l, deadSecret)
	for _, name := range ticketSecrets {
		l.Store(name, m.gateway.Ticket("open"))
	}
	for i := range 3 {
		name := fmt.Sprint("vpn-", i)
		s := &slot{account: &account{name, name, l.Gateway.NewClient()}, isMember: i == 2}
		if i > 0 {
			second := m.spare.NewClient()
			second.AllowedIPs = "203.0.113.0/25, 10.77.0.0/16"
			s.file = name + "/a"
			l.Store(name+"/b", second.File())
		}
		l.Store(s.file, s.client.File())
		m.slots = append(m.slots, s)
	}
	m.slots = append(m.slots, &slot{account: m.slots[2].account, isMember: true})
	m.startTraffic()
	m.ends["agent"] = m.startAgent()
	return m
}

func (m *model) count(what string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.counts[what]++
}

func (m *model) step() {
	s := m.slots[m.random.IntN(len(m.slots))]
	steps := []struct {
		name   string
		weight int
		take   func(*slot)
	}{
		{"ADD", 10, m.add}, {"other ADD", 8, m.addOther}, {"ADD that must fail", 5, m.addInVain}, {"two calls", 6, m.overlap},
		{"DEL", 2, m.del}, {"GC", 1, m.gc}, {"sync", 14, m.sync}, {"sync --allow-narrower", 4, m.allowNarrower}, {"next server", 7, m.next},
		{"edit", 16, m.edit}, {"write that stops", 12, m.stopWrite}, {"collision", 2, m.collide},
		{"store outage", 4, m.toggle("store", func() func() { return takeStoreDown(m.Lab) })},
		{"full state folder", 4, m.toggle("room", func() func() { return fillState(m.Lab) })},
		{"flush the workload", 3, m.flush}, {"flush the node", 3, func(*slot) { reloadFirewall(m.Lab) }}, {"kill the engine", 3, m.killEngine},
		{"damage a hub", 3, m.damageHub},
		{"agent", 2, m.switchAgent},
		{"server dies", 3, m.toggle("server", func() func() { return m.Internet.DropForwarded(lab.To(lab.Endpoint4)) })},
		{"server carries nothing", 2, m.toggle("blackholed", func() func() { return m.spare.DropForwarded() })},
		{"server forgets a key", 2, func(s *slot) { s.client.Rekey() }},
	}
	total := 0
	for _, step := range steps {
		total += step.weight
	}
	pick := m.random.IntN(total)
	for _, step := range steps {
		pick -= step.weight
		if pick < 0 {
			m.trace = append(m.trace, time.Now().Format("05.000 ")+step.name+" "+s.name)
			m.count(step.name)
			step.take(s)
			break
		}
	}
	for _, s := range m.slots {
		s.observe()
	}
}

// startAgent returns the way to kill it.
func (m *model) startAgent() func() {
	cmd := m.CtlCommand("agent", "--interval", "2s")
	cmd.Stderr = m
	return m.Node.Start(cmd)
}

func (m *model) switchAgent(*slot) {
	if kill := m.ends["agent"]; kill != nil {
		kill()
		delete(m.ends, "agent")
	} else {
		m.ends["agent"] = m.startAgent()
	}
}

// store writes a secret, even during an outage.
func (m *model) store(s *slot, text string) {
	if m.ends["store"] != nil {
		m.WriteFile("servers/default/"+s.file+".conf", text)
	} else {
		m.Store(s.file, text)
	}
}

// file lays a client's file out in one of the usual two ways.
func (m *model) file(c *lab.Client) string {
	if m.random.IntN(2) == 0 {
		return c.File()
	}
	endpoint := "Endpoint = " + c.Endpoint + "\n"
	return strings.Replace(strings.Replace(c.File(), endpoint, "", 1), "AllowedIPs", endpoint+"AllowedIPs", 1)
}

func (m *model) anyShape() string {
	names := slices.Sorted(maps.Keys(shapes))
	return names[m.random.IntN(len(names))]
}

func (m *model) edit(s *slot) {
	c := s.client
	switch m.random.IntN(7) {
	case 0:
		c.Rekey()
	case 1:
		c.Close()
		s.client = m.Gateway.NewClient()
		s.client.AllowedIPs = c.AllowedIPs
	case 2:
		endpointAt(endpoints[m.random.IntN(2)])(c)
	case 3:
		c.Extra = []string{"", "DNS = " + lab.Gateway4, "MTU = 1300", fmt.Sprint("ListenPort = ", 5000+m.random.IntN(2))}[m.random.IntN(4)]
	default:
		c.AllowedIPs = m.anyShape()
	}
	m.storeWhole(s)
}

func (m *model) storeWhole(s *slot) {
	m.trace = append(m.trace, "    "+s.name+" has "+s.client.AllowedIPs)
	m.store(s, m.file(s.client))
}

// stopWrite leaves a file that ends anywhere: of the secret as it is, or of an edit that never completes.
func (m *model) stopWrite(s *slot) {
	c := *s.client
	if m.random.IntN(2) == 0 {
		c.AllowedIPs = m.anyShape()
	}
	text := m.file(&c)
	// Before the peer's key, nothing that is left can be parsed.
	from := strings.Index(text, "PresharedKey")
	end := from + m.random.IntN(len(text)-from)
	m.trace = append(m.trace, fmt.Sprintf("    after %q", text[min(from+len("PresharedKey = ")+44, end):end]))
	m.store(s, text[:end])
}

// collide writes a whole secret that cannot be applied while the workload has its address.
func (m *model) collide(s *slot) {
	if s.attached {
		m.store(s, strings.Replace(s.client.File(), s.client.Addr4+"/", s.underlay+"/", 1))
	}
}

// toggle begins a fault that lasts, or ends it.
func (m *model) toggle(name string, begin func() (end func())) func(*slot) {
	return func(*slot) {
		if end := m.ends[name]; end != nil {
			end()
			delete(m.ends, name)
		} else if m.random.IntN(2) == 0 {
			m.ends[name] = begin()
		}
	}
}

func (m *model) flush(s *slot) {
	if s.attached {
		s.locked(func() { s.flushed = true })
		s.w.FlushFirewall()
	}
}

func (m *model) killEngine(s *slot) {
	if !s.attached {
		return
	}
	defer lock(m.Lab, s.w)() // The agent might replace it meanwhile.
	switch {
	case s.w.Link("wg0") == nil:
	case s.isMember:
		s.w.DeleteLink("wg0")
	default:
		m.KillTunnel(s.w.Host)
	}
}

func (m *model) damageHub(s *slot) {
	how := m.random.IntN(3)
	if !s.attached || !s.isMember {
		return
	}
	key, _ := recordOf(m.Lab, s.w).Hub()
	entry, err := stateOf(m.Lab).Lock(context.Background(), key)
	require.NoError(m, err)
	defer entry.Unlock()
	hub := lab.HostAt(m, stateOf(m.Lab).HubNamespace(key.ContainerID))
	isGone := hub.Do(func() error { return nil }) != nil
	switch {
	case isGone:
	case how == 0:
		hub.FlushFirewall()
	case how == 1:
		hub.Destroy()
	case hub.Link("wg0") != nil:
		m.KillTunnel(hub)
	}
}

func (m *model) endFaults() {
	for _, name := range slices.Sorted(maps.Keys(m.ends)) {
		m.ends[name]()
		delete(m.ends, name)
	}
}

// recess stops the faults and the agent. The runtime gives up what it has not attached, and one sync has to do the rest.
func (m *model) recess() {
	m.trace = append(m.trace, "recess")
	m.endFaults()
	for _, s := range m.slots {
		m.storeWhole(s)
		if !s.attached || s.halfReplaced {
			m.remove(s)
		}
	}
	m.trace = append(m.trace, m.Ctl(0, "sync"))
	for _, s := range m.slots {
		if !s.attached {
			continue
		}
		s.locked(func() { s.flushed = false })
		clear(s.leaving)
		require.NoError(m, m.network.Check(s.w), s.name)
		want := []string{s.client.Addr4, m.spare.Endpoint}
		if s.inForce.secret != s.name {
			want = []string{m.gateway.Own4}
		}
		require.Contains(m, want, s.w.SeenAs(lab.Inside4), s.name)
		m.count("tunnels seen working after a recess")
	}
	m.ends["agent"] = m.startAgent()
}
