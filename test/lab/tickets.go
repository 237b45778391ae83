package lab

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/gateway"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// TicketGateway is a keybridge-gateway on a host of its own. Its profiles are open, which leaves by
// the host's own addresses; billing, with both sources; and partner, which reaches only [Inside4].
type TicketGateway struct {
	*Host
	// Own4 and Own6 are the host's addresses. Source4 and Source6 are routed to it too.
	Own4, Own6, Source4, Source6 string
	// Config may be changed before [TicketGateway.Start] or [TicketGateway.WriteConfig].
	Config JSON
	// Process is nil before the first start.
	Process *exec.Cmd
	lab     *Lab
	name    string
}

// NewTicketGateway makes the host, and starts nothing.
func (l *Lab) NewTicketGateway(overrides ...JSON) *TicketGateway {
	n := l.extraGateways.Add(1)
	name, net4, net6 := fmt.Sprint("gateway", n), fmt.Sprint("198.18.", n, "."), fmt.Sprint("2001:db8:9:", n, "::")
	g := &TicketGateway{
		Host: NewHost(l, l.Path(name)), lab: l, name: name,
		Own4: net4 + "2", Own6: net6 + "2", Source4: fmt.Sprint("198.19.0.", n), Source6: fmt.Sprint("2001:db8:a::", n),
	}
	l.Internet.connect(name, g.Host)
	l.Internet.Configure(name, net4+"1/24", net6+"1/64")
	g.Configure("uplink", g.Own4+"/24", g.Own6+"/64")
	g.Configure("lo", g.Source4+"/32", g.Source6+"/128")
	g.Route("0.0.0.0/0", net4+"1")
	g.Route("::/0", net6+"1")
	l.Internet.Route(g.Source4+"/32", g.Own4)
	l.Internet.Route(g.Source6+"/128", g.Own6)
	g.Config = merge(JSON{
		"endpoint": fmt.Sprint(g.Own4, ":", GatewayPort), "subnets": []string{"10.78.0.0/16", "fd78::/64"}, "stateDir": l.Path(name + "-state"), "engine": Engine,
		"profiles": JSON{"open": JSON{}, "billing": JSON{"source": []string{g.Source4, g.Source6}}, "partner": JSON{"destinations": []string{"203.0.113.0/25"}}},
	}, overrides)
	g.WriteConfig()
	return g
}

// Listed is the key gateways for a network that may use these.
func Listed(gateways ...*TicketGateway) JSON {
	var endpoints []string
	for _, g := range gateways {
		endpoints = append(endpoints, g.Config["endpoint"].(string))
	}
	return JSON{"gateways": endpoints}
}

// WriteConfig returns the file's path.
func (g *TicketGateway) WriteConfig() string {
	return g.lab.WriteFile(g.name+".json", Encode(g.Config))
}

// Command returns a call of keybridge-gateway with the configuration.
func (g *TicketGateway) Command(args ...string) *exec.Cmd {
	return exec.Command(filepath.Join(g.lab.Bin, "keybridge-gateway"), append(args, "--config", g.lab.Path(g.name+".json"))...)
}

// Start returns once the gateway is healthy.
func (g *TicketGateway) Start() *TicketGateway {
	g.WriteConfig()
	log, err := os.OpenFile(g.lab.Path(g.name+".log"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	require.NoError(g.t, err)
	defer log.Close()
	g.Process = g.Command("serve")
	g.Process.Stderr = log
	g.Host.Start(g.Process)
	for deadline := time.Now().Add(2 * Timeout); g.Get("http://127.0.0.1:9764/healthz") != "ok\n"; time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			require.Fail(g.t, "the gateway is not healthy", g.Log())
		}
	}
	return g
}

// Stop sends a signal, and waits for the end.
func (g *TicketGateway) Stop(signal os.Signal) {
	require.NoError(g.t, g.Process.Process.Signal(signal))
	_ = g.Process.Wait()
}

// Log returns all that the gateway has logged.
func (g *TicketGateway) Log() string {
	text, _ := os.ReadFile(g.lab.Path(g.name + ".log"))
	return string(text)
}

// Ctl runs a command, checks its exit code, and returns its output.
func (g *TicketGateway) Ctl(code int, args ...string) string {
	g.t.Helper()
	cmd := g.Command(args...)
	output, _ := g.Run(cmd)
	require.Equal(g.t, code, cmd.ProcessState.ExitCode(), "keybridge-gateway %v:\n%s", args, output)
	return output
}

// Ticket issues one. The lab is searched for its token as for a key.
func (g *TicketGateway) Ticket(args ...string) string {
	text := g.Ctl(0, append([]string{"ticket"}, args...)...)
	token, err := wgtypes.ParseKey(TokenOf(g.t, text))
	require.NoError(g.t, err)
	g.lab.Issued(token)
	return text
}

// TokenOf returns a ticket's.
func TokenOf(t T, text string) string {
	ticket, err := wgconf.ParseTicket([]byte(text))
	require.NoError(t, err)
	return ticket.Token.Reveal()
}

// List returns the tickets and leases.
func (g *TicketGateway) List() (listing gateway.Listing) {
	require.NoError(g.t, json.Unmarshal([]byte(g.Ctl(0, "list", "--json")), &listing))
	return listing
}

// Request sends an enrolment by hand. The status is zero where there is no reply.
func (g *TicketGateway) Request(from *Host, token, body string) (status int, text string) {
	req, err := http.NewRequest(http.MethodPost, fmt.Sprint("https://", g.Config["endpoint"], "/v1/enrol"), strings.NewReader(body))
	require.NoError(g.t, err)
	req.Header.Set("Authorization", "Bearer "+token)
	reply, err := from.HTTP().Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer reply.Body.Close()
	data, err := io.ReadAll(reply.Body)
	if err != nil {
		return 0, err.Error()
	}
	return reply.StatusCode, string(data)
}

// Enrolment returns the body of a request for the lease with that number, and its new key.
func Enrolment(lease int, more ...JSON) (body string, key wgtypes.Key) {
	key, _ = wgtypes.GeneratePrivateKey()
	return Encode(append(more, JSON{"lease": fmt.Sprintf("%064x", lease), "publicKey": key.PublicKey().String()})...), key
}
