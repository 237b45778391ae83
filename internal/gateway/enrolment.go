package gateway

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// A refusal is an enrolment's outcome, with all that the caller is told.
type refusal struct {
	outcome string
	status  int
	text    string
}

func (r *refusal) Error() string { return r.text }

// The refusals. A caller without a valid ticket only ever gets refusedTicket.
var (
	refusedTicket  = &refusal{"unknown-ticket", http.StatusForbidden, "the ticket is unknown, or has been revoked"}
	refusedExpired = &refusal{"expired", http.StatusForbidden, "the ticket has expired"}
	refusedStandby = &refusal{
		"standby", http.StatusServiceUnavailable, "this gateway does not have the profile's source or tunnel, so it does not serve it",
	}
	refusedProfile = &refusal{"no-profile", http.StatusForbidden, "the ticket's profile is no longer in the gateway's configuration"}
	refusedSource  = &refusal{
		"wrong-source", http.StatusForbidden, "this node's address is outside the profile's from, or the cluster's",
	}
	refusedClusterTicket = &refusal{
		"cluster-ticket", http.StatusForbidden,
		"a job cannot use a cluster's ticket as its secret: give profile:NAME as the secret instead",
	}
	refusedProfileTicket = &refusal{
		"profile-ticket", http.StatusForbidden,
		"this is a profile's ticket, and nodeTicket needs one from keybridge-gateway ticket --cluster",
	}
	refusedRequest = &refusal{
		"malformed", http.StatusBadRequest, "the request must be POST " + enrol.Path + ", with at most 2 KiB of JSON",
	}
	refusedOutdated = &refusal{"outdated", http.StatusConflict, enrol.OutdatedError{}.Error()}
	refusedRate     = &refusal{"too-fast", http.StatusTooManyRequests, "this ticket enrols too often"}
	refusedKey      = &refusal{"key-in-use", http.StatusConflict, "another lease has that public key"}
	refusedFull     = &refusal{
		"profile-full", http.StatusConflict, "the profile has its maxPeers: raise that, or wait until silent leases end",
	}
	refusedExhausted = &refusal{
		"subnet-exhausted", http.StatusConflict, "the gateway's subnet has no address left: widen it, or wait until silent leases end",
	}
	refusedDisk     = &refusal{"disk", http.StatusInsufficientStorage, errUnwritable.Error()}
	refusedDatapath = &refusal{"datapath", http.StatusServiceUnavailable, "the gateway cannot set its link or its rules"}
)

// An enrolment is one request on its way.
type enrolment struct {
	token secret.Value
	from  netip.Addr
	enrol.Request

	// These are set under the gateway's lock, together with isDone.
	change
	grant  *enrol.Grant
	err    error
	isDone bool
}

func enrolmentOf(req *http.Request) *enrolment {
	caller, _ := netip.ParseAddrPort(req.RemoteAddr)
	token := secret.NewValue(strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer "))
	return &enrolment{token: token, from: caller.Addr().Unmap().WithZone("")}
}

func (g *Gateway) serveNode(w http.ResponseWriter, req *http.Request) {
	switch req.Method + " " + req.URL.Path {
	case http.MethodHead + " " + enrol.EpochPath:
		g.serveVersion(w, req)
	case http.MethodGet + " " + enrol.TicketPath:
		g.serveTicketCheck(w, req)
	default:
		g.serveEnrolment(w, req)
	}
}

// serveEnrolment reads no body before it has seen a valid ticket.
func (g *Gateway) serveEnrolment(w http.ResponseWriter, req *http.Request) {
	e := enrolmentOf(req)
	t, err := g.admission.Load().checkTicket(e.token, e.from)
	if err == nil {
		e.Request, err = readRequest(req)
	}
	if err == nil {
		err = g.enrol(e)
	}
	if err != nil {
		g.refuse(w, e, t, err)
		return
	}
	g.metrics.enrolments.WithLabelValues(e.outcome()).Inc()
	g.log.Info("enrolled", "from", e.from, "outcome", e.outcome(), "addresses", fmt.Sprint(e.now.Addresses), "publicKey", e.PublicKey,
		e.now.holder())
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(e.grant) // The node asks again, and gets the same.
}

// refuse counts, logs and answers a failed enrolment. t is nil if the ticket is unknown.
func (g *Gateway) refuse(w http.ResponseWriter, e *enrolment, t *ticket, err error) {
	log := g.log.With("from", e.from)
	if t != nil {
		log = log.With("ticket", t.id, "profile", t.owner().String(), "ticketName", t.name)
	}
	r, isRefusal := errors.AsType[*refusal](err)
	outdated, isOutdated := errors.AsType[enrol.OutdatedError](err)
	switch {
	case isOutdated:
		r = refusedOutdated
		w.Header().Set(enrol.CounterHeader, fmt.Sprint(outdated.Next))
	case errors.Is(err, errUnwritable):
		r = refusedDisk
	case !isRefusal:
		r = refusedDatapath
	}
	if r == refusedStandby {
		w.Header().Set(remote.NoRetryHeader, "true") // The node then tries its next server without a wait.
	}
	g.metrics.enrolments.WithLabelValues(r.outcome).Inc()
	log.Warn("refused", "outcome", r.outcome, "why", fault.Message(err))
	http.Error(w, r.text, r.status)
}

func (c change) outcome() string {
	switch {
	case c.hasNewSlot():
		return "new"
	case c.now.PublicKey != c.former.PublicKey:
		return "new-key"
	}
	return "unchanged"
}

func readRequest(req *http.Request) (enrol.Request, error) {
	data, readErr := io.ReadAll(io.LimitReader(req.Body, enrol.MaxRequest+1))
	request, err := enrol.ParseRequest(data)
	if readErr != nil || err != nil || req.Method != http.MethodPost || req.URL.Path != enrol.Path {
		return request, refusedRequest
	}
	return request, nil
}

// enrol waits for the lock, and then settles all enrolments that have come meanwhile, with one write to the disk.
func (g *Gateway) enrol(e *enrolment) error {
	g.waiting <- e
	g.mu.Lock()
	defer g.mu.Unlock()
	if e.isDone {
		return e.err
	}
	var batch []*enrolment
	for len(g.waiting) > 0 {
		batch = append(batch, <-g.waiting)
	}
	// The address may have come just now.
	if len(g.unserved) > 0 {
		g.followSources()
	}
	g.settle(batch)
	return e.err
}

func (g *Gateway) settle(batch []*enrolment) {
	var changes []change
	for _, e := range batch {
		e.isDone = true
		e.change, e.err = g.enter(e)
		if e.err == nil {
			changes = append(changes, e.change)
		}
	}
	saveErr := g.save(changes)
	var err error
	if saveErr == nil {
		err = g.carry(changes)
	}
	for _, e := range batch {
		// An enrolment that changes nothing succeeds even if the disk is full.
		if e.err == nil && (!e.isNone() || g.leases[e.now.key] != e.now) {
			e.err = saveErr
		}
		e.err = cmp.Or(e.err, err)
		if e.err == nil {
			e.grant = g.grant(e)
		}
	}
}

func (g *Gateway) enter(e *enrolment) (change, error) {
	// The ticket may have been revoked while the body was read.
	a := g.admission.Load()
	t, err := a.checkTicket(e.token, e.from)
	if err != nil {
		return change{}, err
	}
	p, err := a.profileFor(t, e)
	switch {
	case err != nil:
		return change{}, err
	case g.unserved[p.Name]:
		return change{}, refusedStandby
	case !t.limiter.Allow():
		return change{}, refusedRate
	case e.PublicKey == g.publicKey:
		return change{}, refusedKey
	}
	return g.lease(t, p.Name, e.Request, e.from)
}

func (g *Gateway) grant(e *enrolment) *enrol.Grant {
	p := g.Profiles[e.now.Profile]
	addresses := slices.DeleteFunc(g.Addresses(e.now.Slot), func(address netip.Prefix) bool { return !g.givesAddress(p, address) })
	// The gateway's refusals come from its own addresses, so the tunnel must take those too.
	var servers []netip.Prefix
	for _, server := range slices.Concat(g.dnsOf(p), g.Addrs(config.OwnSlot)) {
		servers = append(servers, cidr.Single(server))
	}
	return &enrol.Grant{
		PublicKey: g.publicKey, Addresses: addresses, DNS: g.dnsOf(p), AllowedIPs: cidr.Union(p.Routed, servers), Names: p.Names,
		Keepalive: uint16(min(25*time.Second, g.LeaseTime/4).Seconds()), KeyLifetime: uint32(p.KeyLifetime.Seconds()),
		BlocksOtherTraffic: p.BlocksOtherTraffic, Profile: e.Profile,
	}
}
