package gateway

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

func TestWhoMayEnrol(t *testing.T) {
	a := &admission{
		tickets:  map[string]*ticket{},
		profiles: map[string]config.Profile{"billing": {From: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}}},
	}
	add := func(text, profile string, expires time.Time) {
		token := secret.NewValue(text)
		hash := enrol.Hash(token)
		a.tickets[enrol.TicketID(token)] = &ticket{ticket1: ticket1{Hash: hash[:], Profile: profile}, expires: expires}
	}
	add("lasting", "billing", time.Time{})
	add("running", "billing", time.Now().Add(time.Hour))
	add("expired", "billing", time.Now())
	add("orphan", "removed", time.Time{})
	for _, tt := range []struct {
		token, from string
		want        error
	}{
		{"lasting", "192.0.2.1", nil},
		{"running", "192.0.2.1", nil},
		{"expired", "192.0.2.1", refusedExpired},
		{"orphan", "192.0.2.1", refusedProfile},
		{"lasting", "198.51.100.1", refusedSource},
		{"unknown", "198.51.100.1", refusedTicket},
		{"", "192.0.2.1", refusedTicket},
	} {
		_, err := a.authorise(&enrolment{token: secret.NewValue(tt.token), from: netip.MustParseAddr(tt.from)})
		assert.Equal(t, tt.want, err, tt)
	}
}
