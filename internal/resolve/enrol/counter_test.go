package enrol

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// oneLease is a gateway that remembers each request, so that a test can deliver it again.
type oneLease struct {
	Client
	counter  Counter
	key      Key
	requests []Request
}

func (g *oneLease) Send(_ context.Context, _ wgconf.Ticket, request Request) (*Grant, error) {
	g.requests = append(g.requests, request)
	if err := g.counter.Advance(request.Counter); err != nil {
		return nil, err
	}
	g.key = request.PublicKey
	return new(Grant), nil
}

func TestLateRequestChangesNoKey(t *testing.T) {
	for name, counter := range map[string]Counter{
		"a new lease":                    0,
		"the node's clock has gone back": Counter(time.Now().Add(time.Hour).UnixNano()),
	} {
		g := &oneLease{counter: counter}
		for _, key := range []Key{{1}, {2}} {
			_, err := Enrol(t.Context(), g, wgconf.Ticket{}, Request{PublicKey: key})
			require.NoError(t, err, name)
			require.Equal(t, key, g.key, name)
		}
		for _, late := range g.requests {
			_, _ = g.Send(t.Context(), wgconf.Ticket{}, late)
			assert.Equal(t, Key{2}, g.key, name)
		}
	}
}
