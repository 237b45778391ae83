package integration

import (
	"fmt"
	"net"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const (
	statusPage = "http://127.0.0.1:8099/healthz"
	withStatus = "KEYBRIDGE_STATUS=8099"
	withProbe  = "KEYBRIDGE_PROBE=" + lab.Inside4 + ":7"
)

// A patient is a working tunnel with a server of its own.
type patient struct {
	*lab.Lab
	server *lab.Gateway
	client *lab.Client
	w      *lab.Workload
	get    func(path string) string
}

// spoil gives one of the file's keys another value.
func (p patient) spoil(field string) {
	key, err := wgtypes.GeneratePrivateKey()
	require.NoError(p, err)
	line := regexp.MustCompile(`(?m)^` + field + ` = .*$`)
	p.Store(p.w.ContainerID, line.ReplaceAllLiteralString(p.client.File(), field+" = "+key.String()))
	// A session would outlast its preshared key.
	p.Ctl(0, "sync")
	p.server.Stop()
	p.server.Start()
}

// verdicts returns whether each report calls the tunnel ok.
func (p patient) verdicts() map[string]bool {
	_, requestErr := p.w.Ask(lab.Call{Addr: lab.Inside4, Timeout: time.Second})
	doctor, _ := p.Node.Run(p.CtlCommand("doctor", p.Path("lab.conflist")))
	answering := regexp.MustCompile(`keybridge_tunnel_answering{container_id="` + p.w.ContainerID + `".* 1\n`)
	return map[string]bool{
		"a request": requestErr == nil,
		"list":      len(reportOf(p.Lab, p.w).Flags) == 0,
		"doctor":    !strings.Contains(doctor, p.w.ContainerID+":eth0"),
		"/healthz":  p.w.Get(statusPage) == "ok\n",
		"metric":    answering.MatchString(p.get("/metrics")),
	}
}

func (p patient) awaitVerdicts(ok bool) {
	p.Helper()
	want := map[string]bool{"a request": ok, "list": ok, "doctor": ok, "/healthz": ok, "metric": ok}
	require.EventuallyWithT(p, func(c *assert.CollectT) { assert.Equal(c, want, p.verdicts()) }, 3*lab.Timeout, 500*time.Millisecond)
}

func TestTunnelReportsAgreeWithARequest(t *testing.T) {
	t.Parallel()
	for name, tt := range map[string]struct {
		fault func(patient)
		probe bool
		// reason is empty where the tunnel works in the end.
		reason string
	}{
		"a wrong private key":         {fault: func(p patient) { p.spoil("PrivateKey") }, reason: "does not answer"},
		"a wrong key of the server's": {fault: func(p patient) { p.spoil("PublicKey") }, reason: "does not answer"},
		"a wrong preshared key":       {fault: func(p patient) { p.spoil("PresharedKey") }, reason: "not authentic"},
		"the way there is lost":       {fault: func(p patient) { p.Internet.DropForwarded(lab.To(p.server.Endpoint)) }, reason: "does not answer"},
		"the way back is lost":        {fault: func(p patient) { p.Internet.DropForwarded(lab.From(p.server.Endpoint)) }, reason: "does not answer"},
		"the node does not forward":   {fault: func(p patient) { p.Node.DropForwarded() }, reason: "does not answer"},
		"the node's firewall reloads": {fault: func(p patient) { reloadFirewall(p.Lab); p.client.Rekey(); p.Store(p.w.ContainerID, p.client.File()) }},
		"a frozen worker":             {fault: func(p patient) { p.SignalWorker(p.w.Host, unix.SIGSTOP) }},
		"a full state folder, and a server that only greets": {
			fault: func(p patient) { fillState(p.Lab); p.server.DropForwarded() }, probe: true, reason: "probe fails",
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := patient{Lab: newLab(t)}
			mountState(p.Lab, 0)
			p.WriteFile("lab.conflist", string(p.Network(allowAll).Bytes))
			_, p.get = startAgent(p.Lab, "--interval", "1000h")
			p.server = p.NewGateway()
			p.client = p.server.NewClient()
			args := []string{withStatus, "KEYBRIDGE_SECRET={workload}"}
			if tt.probe {
				args = append(args, withProbe)
			}
			p.w = attachTo(p.Lab, []*lab.Client{p.client}, args[:1:1]...)
			p.w.SetArgs(append(args, "KEYBRIDGE_WAIT=10s")...)
			p.Network(allowAll).MustAdd(p.w)
			p.awaitVerdicts(true)

			tt.fault(p)
			p.w.Trickle(lab.Inside4, lab.Port)
			works := tt.reason == ""
			p.awaitVerdicts(works)
			if !works {
				p.Eventually("the reason is that "+tt.reason, func() bool { return strings.Contains(p.w.Get(statusPage), tt.reason) })
				p.w.SetArgs(append(args, "KEYBRIDGE_WAIT=1s")...)
			}
			_, err := p.Network(allowAll).Add(p.w)
			assert.Equal(t, works, err == nil, "wait: %v", err)
			assert.Zero(t, p.InClear())
		})
	}
}

func TestTunnelCarriesTrafficWhenWaitReturns(t *testing.T) {
	l := newLab(t)
	for range 5 {
		initiations := l.Gateway.Initiations()
		w := attachTo(l, accountsAt(l.Gateway), "KEYBRIDGE_INBOUND=6881/tcp", "KEYBRIDGE_WAIT=20s")
		before := initiations.Packets()
		w.SeenAs(lab.Inside4)
		assert.Equal(t, before, initiations.Packets(), "the call has had to wait for another handshake")
		require.NoError(t, l.Network().Del(w))
	}
}

func TestTunnelStatusIsNotOKBeforeTheFirstAnswer(t *testing.T) {
	l := newLab(t)
	startAgent(l, "--interval", "1000h")
	forgotten := l.Gateway.NewClient()
	forgotten.Close()
	w, idle := attachTo(l, []*lab.Client{forgotten}, withStatus), attachTo(l, accountsAt(l.Gateway), withStatus)
	l.Eventually("the agent has a verdict", func() bool {
		page := w.Get(statusPage)
		require.NotEqual(t, "ok\n", page)
		return strings.Contains(page, "does not answer")
	})
	l.Eventually("an idle tunnel is ok", func() bool { return idle.Get(statusPage) == "ok\n" })

	for range 200 {
		idle.Must(func() error {
			conn, err := net.Dial("tcp", "127.0.0.1:8099")
			if err == nil {
				t.Cleanup(func() { _ = conn.Close() })
				_, _ = fmt.Fprint(conn, "GET /he")
			}
			return err
		})
	}
	assert.Equal(t, "ok\n", idle.Get(statusPage), "beside slow clients")
}

func TestTunnelThatOnlyListensIsFoundUnanswered(t *testing.T) {
	l := newLab(t)
	startAgent(l, "--interval", "1000h")
	dying, oneWay := l.NewGateway(), l.NewGateway()
	var listeners []*lab.Workload
	for _, server := range []*lab.Gateway{dying, oneWay, l.Gateway} {
		listeners = append(listeners, attachTo(l, accountsAt(server), "KEYBRIDGE_INBOUND=6881/tcp", "KEYBRIDGE_WAIT=20s"))
	}
	dying.Stop()
	l.Internet.DropForwarded(lab.To(oneWay.Endpoint))
	time.Sleep(20 * time.Second)
	awaitFlags(l, listeners[0], "unanswered")
	awaitFlags(l, listeners[1], "unanswered")
	assert.Empty(t, reportOf(l, listeners[2]).Flags)
}

func TestTunnelFindsAPathThatNarrowsLater(t *testing.T) {
	l := newLab(t)
	startAgent(l, "--interval", "1000h")
	w := attachTo(l, accountsAt(l.Gateway))
	l.Eventually("the path has been probed", func() bool { return recordOf(l, w).Tunnel().Choices.ProbedMTU == 1420 })
	l.BlackHole(1400)
	w.Trickle(lab.Inside4, lab.Port)
	time.Sleep(30 * time.Second)
	l.Eventually("the MTU is lowered", func() bool { return w.Link("wg0").Attrs().MTU == 1328 })
	upload(l, w)
}
