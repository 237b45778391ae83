package agent

import (
	"errors"
	"os"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// pingInterval spaces out the questions to a worker. They cost more than the rest of a poll, and a ticket's tunnel has two polls a second.
const pingInterval = 1500 * time.Millisecond

var errFrozen = errors.New("the worker does not answer")

// A namespace is a workload's, as its controller watches it. The model test has one without a kernel.
type namespace interface {
	// exists reports whether its path still leads to it.
	exists() bool
	// poll reads the kill switch's timestamps. It fails with errFrozen if the tunnel's worker does not answer.
	poll(t *spec.Tunnel) ([]firewall.Traffic, error)
	// awaitPacket has packetPassed posted at the next packet through a link.
	awaitPacket(link string) (stop func(), err error)
	close()
}

// A kernelNamespace holds only sockets, and so nothing that could get in a runtime's way.
type kernelNamespace struct {
	ref         netns.Ref
	file        os.FileInfo
	folder      string
	killSwitch  *firewall.KillSwitch
	notifier    *netns.Notifier
	inbox       *inbox
	unsubscribe func()
	// pinged is when the worker has last answered.
	pinged time.Time
}

func openKernelNamespace(dir state.Dir, notifier *netns.Notifier, r *state.Record, in *inbox) (namespace, error) {
	ns, err := r.NetNS.Open()
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	n := &kernelNamespace{ref: r.NetNS, folder: dir.Path(r.Key), notifier: notifier, inbox: in}
	n.file, err = os.Stat(r.NetNS.Path)
	if err != nil {
		return nil, err
	}
	n.killSwitch, err = firewall.Open(ns)
	if err != nil {
		return nil, err
	}
	n.unsubscribe, err = notifier.Subscribe(ns, func() { in.post(func(e *events) { e.namespaceChanged = true }) })
	if err != nil {
		n.killSwitch.Close()
		return nil, err
	}
	return n, nil
}

func (n *kernelNamespace) exists() bool {
	file, err := os.Stat(n.ref.Path)
	return err == nil && os.SameFile(file, n.file)
}

func (n *kernelNamespace) poll(t *spec.Tunnel) ([]firewall.Traffic, error) {
	// A frozen worker keeps its link, so no notification would report it.
	if t.Choices.Engine == spec.EngineUserspace && time.Since(n.pinged) >= pingInterval {
		w := worker.In(n.folder)
		w.Timeout = reconcile.InspectTimeout
		if err := w.Ping(); err != nil {
			return nil, errFrozen
		}
		n.pinged = time.Now()
	}
	return n.killSwitch.Traffic(t.Endpoints())
}

func (n *kernelNamespace) awaitPacket(link string) (stop func(), err error) {
	ns, err := n.ref.Open()
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	return n.notifier.Tripwire(ns, link, func() { n.inbox.post(func(e *events) { e.packetPassed = true }) })
}

func (n *kernelNamespace) close() {
	n.unsubscribe()
	n.killSwitch.Close()
}
