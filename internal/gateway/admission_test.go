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
		tickets: map[string]*ticket{},
		Config: &config.Config{
			Profiles: map[string]config.Profile{"billing": {From: config.Nodes{netip.MustParsePrefix("192.0.2.0/24")}}},
			Clusters: map[string]config.Cluster{"prod": {From: config.Nodes{netip.MustParsePrefix("203.0.113.0/24")}}},
		},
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
	add("nodes", "", time.Time{})
	a.tickets[enrol.TicketID(secret.NewValue("nodes"))].cluster = "prod"
	for _, tt := range []struct {
		token, from string
		want        error
	}{
		{"lasting", "192.0.2.1", nil},
		{"running", "192.0.2.1", nil},
		{"expired", "192.0.2.1", refusedExpired},
		{"orphan", "192.0.2.1", refusedProfile},
		{"lasting", "198.51.100.1", refusedSource},
		{"nodes", "203.0.113.1", nil},
		{"nodes", "192.0.2.1", refusedSource},
		{"unknown", "198.51.100.1", refusedTicket},
		{"", "192.0.2.1", refusedTicket},
	} {
		_, err := a.checkTicket(secret.NewValue(tt.token), netip.MustParseAddr(tt.from))
		assert.Equal(t, tt.want, err, tt)
	}
}
