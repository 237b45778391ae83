package gateway

import (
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
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// A refusal is an enrolment's outcome, with all that the caller is told.
type refusal struct {
	outcome string
	status  int
	text    string
}

func (r *refusal) Error() string { return r.text }

// A caller without a valid ticket only ever gets the first.
var (
	refusedTicket    = &refusal{"unknown-ticket", http.StatusForbidden, "the ticket is unknown, or has been revoked"}
	refusedProfile   = &refusal{"no-profile", http.StatusForbidden, "the ticket's profile is no longer in the gateway's configuration"}
	refusedSource    = &refusal{"wrong-source", http.StatusForbidden, "this node's address is outside the profile's from"}
	refusedRequest   = &refusal{"malformed", http.StatusBadRequest, "the request must be POST " + enrol.Path + ", with at most 1 KiB of JSON"}
	refusedRate      = &refusal{"too-fast", http.StatusTooManyRequests, "this ticket enrols too often"}
	refusedKey       = &refusal{"key-in-use", http.StatusConflict, "another lease has that public key"}
	refusedFull      = &refusal{"profile-full", http.StatusConflict, "the profile has its maxPeers: raise that, or wait until silent leases end"}
	refusedExhausted = &refusal{"subnet-exhausted", http.StatusConflict, "the gateway's subnet has no address left: widen it, or wait until silent leases end"}
	refusedDisk      = &refusal{"disk", http.StatusInsufficientStorage, errUnwritable.Error()}
	refusedDatapath  = &refusal{"datapath", http.StatusServiceUnavailable, "the gateway cannot set its link or its rules"}
)

// serveEnrolment reads no body before it has seen a valid ticket.
func (g *Gateway) serveEnrolment(w http.ResponseWriter, req *http.Request) {
	caller, _ := netip.ParseAddrPort(req.RemoteAddr)
	from := caller.Addr().Unmap().WithZone("")
	token := secret.NewValue(strings.TrimPrefix(req.Header.Get("Authorization"), "Bearer "))
	log := g.log.With("from", from)

	g.mu.Lock()
	t, err := g.authorise(token, from)
	g.mu.Unlock()
	if t != nil {
		log = log.With("ticket", t.id, "profile", t.Profile)
	}
	var request enrol.Request
	if err == nil {
		request, err = readRequest(req)
	}
	var grant *enrol.Grant
	outcome := ""
	if err == nil {
		grant, outcome, err = g.enrol(token, request, from)
	}
	if err != nil {
		r := refusalFor(err)
		g.metrics.enrolments.WithLabelValues(r.outcome).Inc()
		log.Warn("refused", "outcome", r.outcome, "why", fault.Message(err))
		http.Error(w, r.text, r.status)
		return
	}
	g.metrics.enrolments.WithLabelValues(outcome).Inc()
	log.Info("enrolled", "outcome", outcome, "addresses", fmt.Sprint(grant.Addresses), "publicKey", request.PublicKey)
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(grant) // The node asks again, and gets the same.
}

func refusalFor(err error) *refusal {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r
	} else if errors.Is(err, errUnwritable) {
		return refusedDisk
	}
	return refusedDatapath
}

func readRequest(req *http.Request) (enrol.Request, error) {
	data, readErr := io.ReadAll(io.LimitReader(req.Body, enrol.MaxRequest+1))
	request, err := enrol.ParseRequest(data)
	if readErr != nil || err != nil || req.Method != http.MethodPost || req.URL.Path != enrol.Path {
		return request, refusedRequest
	}
	return request, nil
}

// authorise returns the ticket beside a refusal too, if it is valid.
func (g *Gateway) authorise(token secret.Value, from netip.Addr) (*ticket, error) {
	t := g.find(token)
	if t == nil || g.suspended[t.id] {
		return nil, refusedTicket
	}
	switch p, known := g.Profiles[t.Profile]; {
	case !known:
		return t, refusedProfile
	case len(p.From) > 0 && !slices.ContainsFunc(p.From, func(allowed netip.Prefix) bool { return allowed.Contains(from) }):
		return t, refusedSource
	}
	return t, nil
}

func (g *Gateway) enrol(token secret.Value, request enrol.Request, from netip.Addr) (_ *enrol.Grant, outcome string, _ error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	// The ticket may have been revoked while the body was read.
	t, err := g.authorise(token, from)
	switch {
	case err != nil:
		return nil, "", err
	case !t.limiter.Allow():
		return nil, "", refusedRate
	case request.PublicKey == g.publicKey:
		return nil, "", refusedKey
	}
	l, former, err := g.lease(t, request, from)
	if err != nil {
		return nil, "", err
	}
	if g.broken != nil || g.admit(l, former) != nil {
		if _, err := g.restore(true); err != nil {
			return nil, "", err
		}
	}
	switch outcome = "new-key"; former {
	case nil:
		outcome = "new"
	case l:
		outcome = "unchanged"
	}
	return g.grant(l), outcome, nil
}

func (g *Gateway) grant(l *lease) *enrol.Grant {
	p := g.Profiles[l.profile]
	grant := &enrol.Grant{
		PublicKey: g.publicKey, DNS: g.DNS, AllowedIPs: slices.Clone(p.Destinations),
		Keepalive: uint16(min(25*time.Second, g.LeaseTime/4).Seconds()), KeyLifetime: uint32(p.KeyLifetime.Seconds()),
	}
	for _, server := range g.DNS {
		grant.AllowedIPs = append(grant.AllowedIPs, cidr.Single(server))
	}
	grant.AllowedIPs = cidr.Union(grant.AllowedIPs)
	grant.Addresses = slices.DeleteFunc(g.Addresses(l.Slot), func(address netip.Prefix) bool { return !p.Carries(address.Addr()) })
	return grant
}
