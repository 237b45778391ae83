package reconcile

import (
	"errors"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/probe"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file sends a datagram to a tunnel's endpoint, and sees how far it gets. It is a new flow, since one that
// conntrack knows outlives a new firewall. It is no WireGuard message, so it disturbs no session.

// A tracer follows datagrams through the node.
type tracer struct {
	// node is nil where this process may not change the node's nftables.
	node       *firewall.Tracer
	translated func() map[netip.Addr]bool
}

func openTracer() *tracer {
	node, _ := firewall.OpenTracer(0) // If it fails, each trace says that it could not be made.
	return &tracer{node, sync.OnceValue(firewall.TranslatedSources)}
}

func (t *tracer) close() {
	if t.node != nil {
		t.node.Close()
	}
}

// Diagnose traces the reports' tunnels. It flags those that are blocked, and gives the unanswered ones their cure.
func Diagnose(dir state.Dir, reports []*Report) {
	running := slices.DeleteFunc(slices.Clone(reports), func(r *Report) bool {
		return r.Tunnel == nil || r.Phase != state.Ready || r.Has(FlagGone) || r.Has(FlagHidden)
	})
	if len(running) == 0 {
		return
	}
	t := openTracer()
	defer t.close()
	var group errgroup.Group
	group.SetLimit(parallelInspections)
	for _, report := range running {
		group.Go(func() error {
			record, _ := dir.Load(report.Key) // It may have gone since.
			report.addTrace(t.traceRecord(dir, record))
			return nil
		})
	}
	_ = group.Wait()
}

func (r *Report) addTrace(trace Trace) {
	if !trace.Blocked {
		r.cures[FlagUnanswered] = trace.String()
		return
	}
	r.flagFor(trace.Finding, FlagBlocked)
	r.cures[FlagBlocked] = trace.Cure
	r.cures[FlagUnanswered] = "see to what blocks it on this node"
}

// TraceOf traces the tunnel of a record that has just been read.
func TraceOf(dir state.Dir, r *state.Record) Trace {
	t := openTracer()
	defer t.close()
	return t.traceRecord(dir, r)
}

func (t *tracer) traceRecord(dir state.Dir, r *state.Record) Trace {
	if r == nil || r.Tunnel() == nil {
		return untraced
	}
	r = dir.Carrier(r)
	a := inspecting(dir, r)
	defer a.Close()
	if err := a.EnterNamespaceOf(r); err != nil {
		return untraced
	}
	tunnel := a.likelyTunnel()
	return a.blameClock(tunnel, t.trace(a, tunnel))
}

// traceOnce is for a tunnel that is installed, and not yet in the record. It never returns zero.
func (a *Attachment) traceOnce(tunnel *spec.Tunnel) Trace {
	if a.NS == nil {
		return untraced
	}
	t := openTracer()
	defer t.close()
	return a.blameClock(tunnel, t.trace(a, tunnel))
}

// trace returns the trace of the first endpoint that is blocked, or else that of the last endpoint.
func (t *tracer) trace(a *Attachment, tunnel *spec.Tunnel) Trace {
	if !netns.OwnsNode() {
		return untracedWithoutRoot
	}
	if t.node == nil {
		return untraced
	}
	trace := Trace{Finding: "it has no endpoint", Cure: "have a peer call it"}
	for _, endpoint := range tunnel.Endpoints() {
		d := t.follow(a, endpoint)
		d.publicKey = tunnel.Server().PublicKey
		trace = d.judge()
		if trace.Blocked {
			break
		}
	}
	return trace
}

func (t *tracer) follow(a *Attachment, endpoint netip.AddrPort) tracedDatagram {
	d := tracedDatagram{endpoint: endpoint, masquerades: len(a.Record.Masquerade) > 0}
	send := func(payload []byte) error { return probe.SendBeside(a.NS, endpoint, payload) }
	var err error
	d.onNode, err = t.node.Follow(send)
	if errors.Is(err, unix.EPERM) {
		d.refused = true
		d.inWorkload = followRefused(a, send)
	}
	d.hop = routing.NextHopTo(a.NS, endpoint.Addr())
	d.nodeRoutes = routing.RoutedOnNode(endpoint.Addr())
	d.nodeForwards = routing.NodeForwards(endpoint.Addr())
	if d.onNode.Reached == firewall.Left && d.onNode.Source == d.hop.Source {
		d.wasTranslated = t.translated()[d.hop.Source]
	}
	return d
}

// followRefused finds the chain of the workload's own that has dropped a datagram.
func followRefused(a *Attachment, send func([]byte) error) firewall.Trace {
	inside, err := firewall.OpenTracer(a.NS.Fd())
	if err != nil {
		return firewall.Trace{}
	}
	defer inside.Close()
	trace, _ := inside.Follow(func(payload []byte) error {
		_ = send(payload) // It is refused again.
		return nil
	})
	return trace
}

// A Trace says where a tunnel's datagrams end, and what to do about it.
type Trace struct {
	// Blocked is set where they do not get out of the node.
	Blocked       bool
	Finding, Cure string
}

func (t Trace) String() string { return t.Finding + ": " + t.Cure }

var untraced = Trace{Finding: "its datagrams cannot be traced from here", Cure: "run keybridgectl doctor as root on the node"}

var untracedWithoutRoot = Trace{
	Finding: "its datagrams cannot be traced without root",
	Cure:    "check the file's Endpoint and keys, and that this machine may send UDP there",
}
