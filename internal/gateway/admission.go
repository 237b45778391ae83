package gateway

import (
	"fmt"
	"maps"
	"net/http"
	"net/netip"
	"time"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// This file decides who may enrol, and tells the nodes when that or a profile has changed.

// An admission is replaced and never changed, so a caller without a ticket takes no lock.
type admission struct {
	*config.Config
	tickets map[string]*ticket
	version enrol.Version
	// replaced is closed once there is a newer one.
	replaced chan struct{}
}

// publishAdmission must be called after each change of the tickets, the configuration or the version.
func (g *Gateway) publishAdmission() {
	tickets := maps.Clone(g.tickets)
	maps.DeleteFunc(tickets, func(id string, _ *ticket) bool { return g.suspended[id] })
	if former := g.admission.Swap(&admission{g.Config, tickets, g.version, make(chan struct{})}); former != nil {
		close(former.replaced)
	}
}

// checkTicket checks a token and the node that it comes from. It returns a known ticket even when it refuses, for the log.
func (a *admission) checkTicket(token secret.Value, from netip.Addr) (*ticket, error) {
	t := find(a.tickets, token)
	if t == nil {
		return nil, refusedTicket
	}
	p, hasProfile := a.Profiles[t.Profile]
	switch {
	case t.hasExpired():
		return t, refusedExpired
	case t.cluster == "" && !hasProfile:
		return t, refusedProfile
	case !p.From.Has(from) || !a.Clusters[t.cluster].From.Has(from):
		return t, refusedSource
	}
	return t, nil
}

// profileFor returns the profile under which a request with a valid ticket gets its lease.
func (a *admission) profileFor(t *ticket, e *enrolment) (config.Profile, error) {
	name := t.Profile
	switch {
	case t.cluster != "" && e.Profile == "":
		return config.Profile{}, refusedClusterTicket
	case t.cluster == "" && e.Profile != "":
		return config.Profile{}, refusedProfileTicket
	case t.cluster != "":
		name = e.Profile
	}
	// A profile that does not exist admits nobody, so the answer says nothing about which do.
	p, identity := a.Profiles[name], t.identityOf(e.Workload)
	if !p.Admits(identity) {
		return p, &refusal{"not-admitted", http.StatusForbidden,
			fmt.Sprintf("the workload is not admitted: add %q to the admit of the profile %.63q, if there is one", identity, name)}
	}
	if !p.From.Has(e.from) {
		return p, refusedSource
	}
	return p, nil
}

// serveTicketCheck lets a node try a cluster's ticket before it gives up the one that it has.
func (g *Gateway) serveTicketCheck(w http.ResponseWriter, req *http.Request) {
	e := enrolmentOf(req)
	t, err := g.admission.Load().checkTicket(e.token, e.from)
	if err == nil && t.cluster == "" {
		err = refusedProfileTicket
	}
	if err != nil {
		g.refuse(w, e, t, err)
	}
}

// serveVersion answers at once, unless the caller knows the present version.
func (g *Gateway) serveVersion(w http.ResponseWriter, req *http.Request) {
	if known := enrol.ReadVersion(req.Header); known == g.admission.Load().version {
		g.awaitChange(w, req, known)
	}
	g.admission.Load().version.Write(w.Header())
}

// awaitChange does not wait while so many do that enrolments could lack connections. The node then asks again and again.
func (g *Gateway) awaitChange(w http.ResponseWriter, req *http.Request, known enrol.Version) {
	defer g.waitingNodes.Add(-1)
	if g.waitingNodes.Add(1) > maxWaitingNodes {
		return
	}
	stopCounting(req)
	deadline := time.Now().Add(enrol.LongestWait + requestTimeout)
	controller := http.NewResponseController(w)
	_, _ = controller.SetReadDeadline(deadline), controller.SetWriteDeadline(deadline) // At worst the node asks again sooner.
	timeout := time.After(enrol.LongestWait)
	for a := g.admission.Load(); a.version == known; a = g.admission.Load() {
		select {
		case <-a.replaced:
		case <-timeout:
			return
		case <-req.Context().Done():
			return
		}
	}
}
