package enrol

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// A Client carries a node's requests to gateways.
type Client interface {
	// Send makes one request for a lease. [Enrol] gives it its counter.
	Send(ctx context.Context, ticket wgconf.Ticket, r Request) (*Grant, error)
	// Epoch asks which replica serves at an endpoint. It needs no ticket.
	Epoch(ctx context.Context, endpoint wgconf.Endpoint) (string, error)
}

// HTTPS is the real [Client].
type HTTPS struct{}

// Epoch cannot check the gateway's key, which only a ticket names. It sends no secret, and a false answer can only
// make tunnels enrol again.
func (HTTPS) Epoch(ctx context.Context, endpoint wgconf.Endpoint) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodHead, "https://"+endpoint.String()+EpochPath, nil)
	if err != nil {
		return "", err
	}
	transport := &http.Transport{
		TLSClientConfig:   &tls.Config{MinVersion: tls.VersionTLS13, InsecureSkipVerify: true},
		DisableKeepAlives: true, MaxResponseHeaderBytes: MaxRequest,
	}
	context.AfterFunc(ctx, transport.CloseIdleConnections) // Go would otherwise go on dialling after the request has ended.
	reply, err := transport.RoundTrip(req)
	if err != nil {
		return "", err
	}
	defer reply.Body.Close()
	return reply.Header.Get(EpochHeader), nil
}

// Send lets the token leave only once the gateway has proved its key.
func (HTTPS) Send(ctx context.Context, ticket wgconf.Ticket, r Request) (*Grant, error) {
	client := remote.NewClient(&tls.Config{
		MinVersion: tls.VersionTLS13,
		// The ticket names the key itself, so there is no chain or name to verify.
		InsecureSkipVerify: true,
		VerifyConnection: func(s tls.ConnectionState) error {
			if Fingerprint(s.PeerCertificates[0]) != ticket.Fingerprint {
				return fault.New(fault.Denied,
					"its key is not the ticket's: another server answers there, or the gateway has lost its stateDir and needs new tickets")
			}
			return nil
		},
	})
	client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	server := fmt.Sprintf("the gateway %s", ticket.Endpoint)
	body, _ := json.Marshal(r) // It is made of text.
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+ticket.Endpoint.String()+Path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+ticket.Token.Reveal())
	req.Close = true
	reply, err := client.Do(req)
	if err != nil {
		return nil, remote.Failure(server, err)
	}
	defer reply.Body.Close()
	data, _ := io.ReadAll(reply.Body) // The client has read it whole.
	next, err := strconv.ParseInt(reply.Header.Get(CounterHeader), 10, 64)
	if err == nil {
		return nil, OutdatedError{Counter(next)}
	}
	if reply.StatusCode != http.StatusOK {
		return nil, remote.Refusal(server, reply.StatusCode, string(data), "ask its operator about the ticket "+TicketID(ticket.Token),
			ticket.Token)
	}
	grant := new(Grant)
	if len(data) > wgconf.MaxSize || json.Unmarshal(data, grant) != nil {
		return nil, fault.New(fault.Unusable, "%s sent a reply that cannot be read: see its log", server)
	}
	return grant, nil
}
