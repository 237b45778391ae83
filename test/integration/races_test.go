package integration

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"path"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file has, on a real network, some of the orderings that package agent tests without one.

// A slowVault is a fake, since the real one cannot be made to take its time.
type slowVault struct {
	mu      sync.Mutex
	secrets map[string]JSON
	delay   time.Duration
	// running counts the requests that are under way, and most is its highest value.
	running, most int
}

// newSlowVault also returns a network's configuration for it.
func newSlowVault(l *lab.Lab, secrets map[string]JSON) (*slowVault, JSON) {
	v := &slowVault{secrets: secrets}
	server := httptest.NewUnstartedServer(v)
	l.Node.Must(func() (err error) { server.Listener, err = net.Listen("tcp", "127.0.0.1:8200"); return err })
	server.Start()
	l.Cleanup(server.Close)
	return v, JSON{"store": JSON{
		"type": "vault", "address": server.URL, "kvVersion": 1, "auth": JSON{"tokenFile": l.WriteFile("vault.token", "a-token")},
	}}
}

func (v *slowVault) setDelay(delay time.Duration) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.delay = delay
}

func (v *slowVault) count(change int) (delay time.Duration, most int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.running += change
	v.most = max(v.most, v.running)
	return v.delay, v.most
}

func (v *slowVault) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	delay, _ := v.count(1)
	select {
	case <-time.After(delay):
	case <-r.Context().Done():
	}
	v.count(-1)
	_ = json.NewEncoder(w).Encode(JSON{"data": v.secrets[path.Base(r.URL.Path)]})
}

func TestIdleTunnelsFollowATakeoverDespiteASlowStore(t *testing.T) {
	l := newLab(t)
	r := l.NewReplicas()
	vault, store := newSlowVault(l, map[string]JSON{"vpn": {"wireguard": r.Declare("billing-2027")}})
	r.A.Start()
	r.B.Start()
	r.MoveTo(r.A)
	startAgent(l, "--interval", "1000h", "--concurrency", "2")
	network := l.Network(store, lab.Listed(r.A))
	busy := network.Attach(vpn)
	idle := []*lab.Workload{network.Attach(vpn), network.Attach(vpn), network.Attach(vpn), network.Attach(vpn)}
	for _, w := range idle {
		l.Eventually("the agent has found it well", func() bool { return recordOf(l, w).Tunnel().Choices.ProbedMTU != 0 })
	}
	busy.Trickle(lab.Inside4, lab.Port)

	vault.setDelay(2 * time.Second)
	r.MoveTo(r.B)
	for _, w := range idle {
		l.Eventually("an idle one has enrolled", func() bool { return enrolments(r.B, w) > 0 })
	}
}

func TestSlowStoreHoldsUpNoFailover(t *testing.T) {
	const concurrency, others = 2, 12
	l := newLab(t)
	dying, spare := l.NewGateway(), l.NewGateway()
	accounts := accountsAt(dying, spare)
	secrets := map[string]JSON{"vpn": {"1.conf": accounts[0].File(), "2.conf": accounts[1].File()}}
	for i := range others {
		secrets[fmt.Sprint("other-", i)] = JSON{"wireguard": l.Gateway.NewClient().File()}
	}
	vault, store := newSlowVault(l, secrets)
	network := l.Network(store)
	w := network.Attach(vpn)
	for i := range others {
		network.Attach(fmt.Sprint("KEYBRIDGE_SECRET=other-", i))
	}
	vault.setDelay(time.Second)
	startAgent(l, "--interval", "10ms", "--concurrency", fmt.Sprint(concurrency))
	w.Trickle(lab.Inside4, lab.Port)
	require.Equal(t, dying.Endpoint, w.SeenAs(lab.Inside4))

	dying.Stop()
	w.AwaitSeenAs(lab.Inside4, spare.Endpoint)
	_, most := vault.count(0)
	assert.Equal(t, concurrency, most)
}

func TestGatewayRefusesAnEnrolmentThatArrivesLate(t *testing.T) {
	l := newLab(t)
	g := l.NewTicketGateway().Start()
	text := g.Ticket("billing")
	l.Store("vpn", text)
	before := time.Now()
	w := l.Network(lab.Listed(g)).Attach(vpn)
	ticket, err := wgconf.ParseTicket([]byte(text))
	require.NoError(t, err)
	lease, err := state.Dir(l.Path("state")).LeaseID(t.Context(), recordOf(l, w).Key, ticket.Fingerprint)
	require.NoError(t, err)
	enrolOtherKey := func(at time.Time) int {
		_, key := lab.Enrolment(0)
		body := lab.Encode(JSON{"lease": lease, "publicKey": key.PublicKey().String(), "counter": at.UnixNano()})
		status, _ := g.Request(l.Node, ticket.Token.Reveal(), body)
		return status
	}
	runningKey := reportOf(l, w).Tunnel.PublicKey

	assert.Equal(t, http.StatusConflict, enrolOtherKey(before))
	g.Stop(syscall.SIGTERM)
	g.Start()
	assert.Equal(t, http.StatusConflict, enrolOtherKey(before), "after a restart")
	assert.Equal(t, runningKey, g.List().Leases[0].PublicKey.String())

	// The control. To the node, it is as if its clock had gone back by an hour.
	require.Equal(t, http.StatusOK, enrolOtherKey(time.Now().Add(time.Hour)))
	require.NotEqual(t, runningKey, g.List().Leases[0].PublicKey.String())
	l.Ctl(0, "sync")
	assert.Equal(t, runningKey, g.List().Leases[0].PublicKey.String())
}
