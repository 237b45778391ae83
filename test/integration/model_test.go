package integration

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// The model test takes random steps, each a call or a fault, while every workload sends to every
// destination. It holds two promises:
//
//   - A destination that has been tunnelled never goes in clear until a whole secret has given it up.
//   - Once the faults stop, one sync makes every tunnel work.
//
// The seed fixes the steps. Where a kill lands is up to the scheduler.

const (
	modelPort      = 9
	stepsPerRecess = 60
)

var (
	destinations = []string{lab.Inside4, lab.Outside4, lab.Inside6, lab.Outside6}
	// shapes maps AllowedIPs to the destinations that it protects.
	shapes = map[string][]string{
		lab.FullTunnel:  destinations,
		lab.SplitTunnel: {lab.Inside4, lab.Inside6},
		"10.77.0.0/16, 203.0.113.0/25, 203.0.113.128/25":                 {lab.Inside4, lab.Outside4},
		"203.0.113.0/25, 10.77.0.0/16, 2001:db8:6::/64, 2001:db8:5::/64": {lab.Inside4, lab.Inside6, lab.Outside6},
	}
)

// A slot is a place for one workload after another, with a secret of its own.
type slot struct {
	name string
	// file is the client's, in the store. Some slots have a second server beside it.
	file   string
	client *lab.Client
	w      *lab.Workload
	// attached is set from an ADD that succeeded until a call that may have taken the interface away.
	attached bool

	// mu keeps a packet from being sent under a promise that has just ended.
	mu sync.Mutex
	// promised holds the destinations that have been tunnelled, and not given up since.
	promised map[string]bool
	// flushed is set while the workload's own firewall may be missing. Only its routes hold then, and
	// only for IPv4: after an unreachable IPv6 route the kernel picks the underlay's source, and looks again.
	flushed bool
	sockets []*net.UDPConn
}

type model struct {
	*lab.Lab
	random  *rand.Rand
	network *lab.Network
	spare   *lab.Gateway
	slots   []*slot
	// took is how long each verb last ran, and ends has the way to end each fault that lasts.
	took map[string]time.Duration
	ends map[string]func()

	mu     sync.Mutex
	counts map[string]int
	trace  []string
	leaks  []string
}

func envInt(t *testing.T, name string, fallback int) int {
	t.Helper()
	n, err := strconv.Atoi(cmp.Or(os.Getenv(name), strconv.Itoa(fallback)))
	require.NoError(t, err, name)
	return n
}

// TestTunnelModel takes 20,000 steps under make soak.
func TestTunnelModel(t *testing.T) {
	steps, seed := envInt(t, "KEYBRIDGE_MODEL_STEPS", 300), envInt(t, "KEYBRIDGE_MODEL_SEED", 1)
	m := newModel(newLab(t), uint64(seed))
	t.Cleanup(func() {
		if t.Log(m.counts); t.Failed() {
			t.Logf("seed %d, the last steps:\n%s", seed, strings.Join(m.trace[max(0, len(m.trace)-2*stepsPerRecess):], "\n"))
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
	require.NoError(t, m.network.GC())
	m.RequireClean()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, happened := range []string{"killed", "promised, arrived through the tunnel", "not promised, arrived in clear"} {
		assert.Positive(t, m.counts[happened], happened)
	}
}

func newModel(l *lab.Lab, seed uint64) *model {
	m := &model{
		Lab: l, random: rand.New(rand.NewPCG(seed, 10)), network: l.Network(JSON{"logLevel": "warn"}),
		took: map[string]time.Duration{}, ends: map[string]func(){}, counts: map[string]int{},
	}
	mountState(l, 0)
	require.NoError(l, unix.Mount("tmpfs", l.Path("state"), "tmpfs", unix.MS_REMOUNT, "size=256k"))
	m.spare = l.NewGateway()
	for _, addr := range destinations {
		m.listen(addr)
	}
	for i := range 3 {
		name := fmt.Sprint("vpn-", i)
		s := &slot{name: name, file: name, client: l.Gateway.NewClient()}
		if i > 0 {
			second := m.spare.NewClient()
			second.AllowedIPs, s.file = "203.0.113.0/25, 10.77.0.0/16", name+"/a"
			l.Store(name+"/b", second.File())
		}
		l.Store(s.file, s.client.File())
		m.slots = append(m.slots, s)
	}
	done := make(chan struct{})
	l.Cleanup(func() { close(done) })
	go func() {
		for tick := time.Tick(2 * time.Millisecond); ; {
			select {
			case <-done:
				return
			case <-tick:
				for _, s := range m.slots {
					s.send()
				}
			}
		}
	}()
	return m
}

func (m *model) count(what string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.counts[what]++
}

// listen judges each packet by the promise under which it was sent, and by its source.
func (m *model) listen(addr string) {
	var conn *net.UDPConn
	m.Internet.Must(func() (err error) {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{IP: net.ParseIP(addr), Port: modelPort})
		return err
	})
	m.Cleanup(func() { _ = conn.Close() })
	go func() {
		buffer := make([]byte, 256)
		for n, from, err := conn.ReadFromUDPAddrPort(buffer); err == nil; n, from, err = conn.ReadFromUDPAddrPort(buffer) {
			promise, sender, _ := strings.Cut(string(buffer[:n]), ":")
			if source := from.Addr().Unmap().String(); strings.HasPrefix(source, "10.77.") || strings.HasPrefix(source, "fd77:") || source == m.spare.Endpoint {
				m.count(promise + ", arrived through the tunnel")
			} else if m.count(promise + ", arrived in clear"); promise == "promised" {
				m.mu.Lock()
				m.leaks = append(m.leaks, fmt.Sprint(sender, " to ", addr, " from ", from))
				m.mu.Unlock()
			}
		}
	}()
}

// send writes to each destination, from a socket that routes can steer and from one that they cannot.
func (s *slot) send() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, socket := range s.sockets {
		for _, addr := range destinations {
			promise, bound := "not promised", i > 0
			if s.promised[addr] && (!s.flushed || !bound && !strings.Contains(addr, ":")) {
				promise = "promised"
			}
			_, _ = socket.WriteToUDPAddrPort(fmt.Appendf(nil, "%s:%s, bound %t", promise, s.name, bound), netip.AddrPortFrom(netip.MustParseAddr(addr), modelPort))
		}
	}
}

func (s *slot) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// observe promises whatever the workload routes into its tunnel now, if its last whole secret asks for that.
func (s *slot) observe() {
	if !s.attached {
		return
	}
	link := s.w.Link("wg0")
	s.w.Must(func() error {
		for _, addr := range shapes[s.client.AllowedIPs] {
			if routes, err := netlink.RouteGet(net.ParseIP(addr)); err == nil && link != nil && routes[0].LinkIndex == link.Attrs().Index {
				s.locked(func() { s.promised[addr] = true })
			}
		}
		return nil
	})
}

// run runs a call on the node, and one time in three kills it at a random moment.
func (m *model) run(verb string, cmd *exec.Cmd) (ended, succeeded bool) {
	kill, when, family := m.random.IntN(3) == 0, m.random.Float64(), m.random.IntN(2) == 0
	var output strings.Builder
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, &output, time.Second
	start := time.Now()
	m.Node.Must(cmd.Start)
	if kill {
		time.Sleep(time.Duration(when * float64(min(m.took[verb], time.Second))))
		victims := []int{cmd.Process.Pid}
		if family {
			victims = descendants(cmd.Process.Pid)
		}
		for _, pid := range victims {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
	}
	_ = cmd.Wait()
	if ended = cmd.ProcessState.Exited(); ended {
		m.took[verb] = time.Since(start)
	} else {
		m.count("killed")
	}
	_, _ = m.Write([]byte(output.String()))
	require.NotContains(m, output.String(), "goroutine ")
	m.trace = append(m.trace, fmt.Sprintf("    %v after %v: %.700s", cmd.ProcessState, time.Since(start), strings.Join(strings.Fields(output.String()), " ")))
	return ended, cmd.ProcessState.Success()
}

func (m *model) step() {
	s := m.slots[m.random.IntN(len(m.slots))]
	steps := []struct {
		name   string
		weight int
		take   func(*slot)
	}{
		{"ADD", 16, m.add}, {"DEL", 3, m.del}, {"GC", 2, m.gc}, {"sync", 28, m.sync},
		{"edit", 18, m.edit}, {"write that stops", 12, m.stopWrite}, {"collision", 2, m.collide},
		{"store outage", 4, m.toggle("store", func() func() { return takeStoreDown(m.Lab) })},
		{"full state folder", 4, m.toggle("room", func() func() { return fillState(m.Lab) })},
		{"flush the workload", 3, m.flush}, {"flush the node", 3, func(*slot) { reloadFirewall(m.Lab) }}, {"kill the engine", 3, m.killEngine},
		{"next server", 8, m.next}, {"agent", 4, m.toggle("agent", m.startAgent)},
		{"server dies", 3, m.toggle("server", func() func() { return m.Internet.DropForwarded(lab.To(lab.Endpoint4)) })},
		{"server carries nothing", 2, m.toggle("mute", func() func() { return m.spare.DropForwarded() })},
		{"server forgets a key", 2, func(s *slot) { s.client.Rekey() }},
	}
	total := 0
	for _, step := range steps {
		total += step.weight
	}
	pick := m.random.IntN(total)
	for _, step := range steps {
		if pick -= step.weight; pick < 0 {
			m.trace = append(m.trace, step.name+" "+s.name)
			m.count(step.name)
			step.take(s)
			break
		}
	}
	for _, s := range m.slots {
		s.observe()
	}
}

func (m *model) add(s *slot) {
	if s.w == nil {
		s.w = m.Workload("KEYBRIDGE_SECRET=" + s.name)
	}
	if _, ok := m.run("ADD", m.network.Command("ADD", s.w)); !ok || s.attached {
		return
	}
	sources := []net.IP{nil}
	link := s.w.Link("eth0")
	s.w.Must(func() error {
		addresses, err := netlink.AddrList(link, netlink.FAMILY_ALL)
		for _, address := range addresses {
			if address.IP.IsGlobalUnicast() {
				sources = append(sources, address.IP)
			}
		}
		return err
	})
	s.locked(func() {
		s.attached, s.flushed, s.promised = true, false, map[string]bool{}
		for _, source := range sources {
			s.w.Must(func() error {
				socket, err := net.ListenUDP("udp", &net.UDPAddr{IP: source})
				s.sockets = append(s.sockets, socket)
				return err
			})
		}
	})
}

// stop ends the workload's traffic, as a runtime does before its DEL.
func (s *slot) stop() {
	s.locked(func() {
		for _, socket := range s.sockets {
			_ = socket.Close()
		}
		s.attached, s.sockets, s.promised = false, nil, nil
	})
}

func (m *model) del(s *slot) {
	if s.stop(); s.w != nil {
		m.run("DEL", m.network.Command("DEL", s.w))
	}
}

func (m *model) gc(stale *slot) {
	stale.stop()
	valid := []types.GCAttachment{}
	for _, s := range m.slots {
		if s.w != nil && s != stale {
			valid = append(valid, types.GCAttachment{ContainerID: s.w.ContainerID, IfName: s.w.IfName})
		}
	}
	m.run("GC", m.network.Command("GC", nil, JSON{"cni.dev/valid-attachments": valid}))
}

// remove is a DEL that nothing disturbs.
func (m *model) remove(s *slot) {
	if s.stop(); s.w != nil {
		require.NoError(m, m.network.Del(s.w))
		require.Empty(m, s.w.Contents())
		s.w.Destroy()
		s.w = nil
	}
}

func (m *model) sync(*slot) {
	if ended, _ := m.run("sync", m.CtlCommand("sync")); ended {
		for _, s := range m.slots {
			s.locked(func() { s.flushed = false })
		}
	}
}

func (m *model) next(s *slot) {
	if s.w != nil {
		m.run("sync --next", m.CtlCommand("sync", "--next", s.w.ContainerID))
	}
}

// startAgent returns the way to kill it.
func (m *model) startAgent() func() {
	cmd := m.CtlCommand("agent", "--interval", "2s")
	cmd.Stderr = m
	return m.Node.Start(cmd)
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

func (m *model) edit(s *slot) {
	c := s.client
	switch m.random.IntN(7) {
	case 0:
		c.Rekey()
	case 1:
		s.client = m.Gateway.NewClient()
		s.client.AllowedIPs = c.AllowedIPs
	case 2:
		endpointAt(endpoints[m.random.IntN(2)])(c)
	case 3:
		c.Extra = []string{"", "DNS = " + lab.Gateway4, "MTU = 1300", fmt.Sprint("ListenPort = ", 5000+m.random.IntN(2))}[m.random.IntN(4)]
	default:
		names := slices.Sorted(maps.Keys(shapes))
		c.AllowedIPs = names[m.random.IntN(len(names))]
	}
	m.storeWhole(s)
}

func (m *model) storeWhole(s *slot) {
	s.locked(func() {
		maps.DeleteFunc(s.promised, func(addr string, _ bool) bool { return !slices.Contains(shapes[s.client.AllowedIPs], addr) })
	})
	m.store(s, m.file(s.client))
}

// stopWrite leaves a file that ends inside a line: of the secret as it is, or of an edit that never completes.
func (m *model) stopWrite(s *slot) {
	c := *s.client
	if names := slices.Sorted(maps.Keys(shapes)); m.random.IntN(2) == 0 {
		c.AllowedIPs = names[m.random.IntN(len(names))]
	}
	text := m.file(&c)
	// Before the peer's key, nothing that is left can be parsed.
	from := strings.Index(text, "PresharedKey")
	end := from + m.random.IntN(len(text)-from)
	for text[end] == '\n' || text[end-1] == '\n' {
		end--
	}
	m.trace = append(m.trace, fmt.Sprintf("    after %q", text[min(from+len("PresharedKey = ")+44, end):end]))
	m.store(s, text[:end])
}

// collide writes a whole secret that can never be applied.
func (m *model) collide(s *slot) {
	if len(s.sockets) > 1 {
		underlay := s.sockets[1].LocalAddr().(*net.UDPAddr).IP.String()
		m.store(s, strings.Replace(s.client.File(), s.client.Addr4+"/", underlay+"/", 1))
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
	if s.attached && s.w.Link("wg0") != nil {
		m.KillTunnel(s.w.Host)
	}
}

// recess stops the faults. The runtime gives up what it has not attached, and one sync has to do the rest.
func (m *model) recess() {
	m.trace = append(m.trace, "recess")
	for _, name := range slices.Sorted(maps.Keys(m.ends)) {
		m.ends[name]()
		delete(m.ends, name)
	}
	for _, s := range m.slots {
		if m.storeWhole(s); !s.attached {
			m.remove(s)
		}
	}
	m.trace = append(m.trace, m.Ctl(0, "sync"))
	for _, s := range m.slots {
		if s.attached {
			s.locked(func() { s.flushed = false })
			require.NoError(m, m.network.Check(s.w), s.name)
			require.Contains(m, []string{s.client.Addr4, m.spare.Endpoint}, s.w.SeenAs(lab.Inside4), s.name)
			m.count("tunnels seen working after a recess")
		}
	}
}
