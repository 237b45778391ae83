package enrol

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// A Client carries a node's requests to gateways.
type Client interface {
	// Send makes one request for a lease. [Enrol] gives it its counter.
	Send(ctx context.Context, ticket wgconf.Ticket, r Request) (*Grant, error)
	// Version asks which replica serves at an endpoint. It needs no ticket. Unless known is zero, it waits for another version.
	Version(ctx context.Context, endpoint wgconf.Endpoint, known Version) (Version, error)
}

// HTTPS is the real [Client].
type HTTPS struct{}

// Version cannot check the gateway's key, which only a ticket names. It sends no secret, and a false answer can only
// make tunnels enrol again.
func (HTTPS) Version(ctx context.Context, endpoint wgconf.Endpoint, known Version) (Version, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodHead, "https://"+endpoint.String()+EpochPath, nil)
	if err != nil {
		return Version{}, err
	}
	known.Write(req.Header)
	// A request that waits at a dead replica ends with the next keepalive, which the replica that has taken over resets.
	dialer := net.Dialer{KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 2 * time.Second, Interval: time.Second, Count: 5}}
	transport := &http.Transport{
		TLSClientConfig:   &tls.Config{MinVersion: tls.VersionTLS13, InsecureSkipVerify: true},
		DialContext:       dialer.DialContext,
		DisableKeepAlives: true, MaxResponseHeaderBytes: MaxRequest,
	}
	context.AfterFunc(ctx, transport.CloseIdleConnections) // Go would otherwise go on dialling after the request has ended.
	reply, err := transport.RoundTrip(req)
	if err != nil {
		return Version{}, err
	}
	defer reply.Body.Close()
	return ReadVersion(reply.Header), nil
}

// ReadVersion returns the one in a request's or a reply's headers.
func ReadVersion(h http.Header) Version { return Version{h.Get(EpochHeader), h.Get(RevisionHeader)} }

// Write puts the version into headers.
func (v Version) Write(h http.Header) {
	h.Set(EpochHeader, v.Epoch)
	h.Set(RevisionHeader, v.Revision)
}

// call lets the token leave only once the gateway has proved its key. The caller must close the reply's body.
func call(ctx context.Context, ticket wgconf.Ticket, method, path string, body []byte) (*http.Response, error) {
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
	req, err := http.NewRequestWithContext(ctx, method, "https://"+ticket.Endpoint.String()+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+ticket.Token.Reveal())
	req.Close = true
	reply, err := client.Do(req)
	if err != nil {
		return nil, remote.Failure(serverOf(ticket), err)
	}
	return reply, nil
}

func serverOf(ticket wgconf.Ticket) string { return fmt.Sprintf("the gateway %s", ticket.Endpoint) }

func refusal(ticket wgconf.Ticket, status int, text []byte) error {
	return remote.Refusal(serverOf(ticket), status, string(text), "ask its operator about the ticket "+TicketID(ticket.Token), ticket.Token)
}

// CheckTicket asks a gateway whether it takes a cluster's ticket from this node. It makes no lease.
func CheckTicket(ctx context.Context, ticket wgconf.Ticket) error {
	reply, err := call(ctx, ticket, http.MethodGet, TicketPath, nil)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	text, _ := io.ReadAll(reply.Body) // The client has read it whole.
	if reply.StatusCode != http.StatusOK {
		return refusal(ticket, reply.StatusCode, text)
	}
	return nil
}

// Send asks for a lease.
func (HTTPS) Send(ctx context.Context, ticket wgconf.Ticket, r Request) (*Grant, error) {
	body, _ := json.Marshal(r) // It is made of text.
	reply, err := call(ctx, ticket, http.MethodPost, Path, body)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	data, _ := io.ReadAll(reply.Body) // The client has read it whole.
	next, err := strconv.ParseInt(reply.Header.Get(CounterHeader), 10, 64)
	if err == nil {
		return nil, OutdatedError{Counter(next)}
	}
	if reply.StatusCode != http.StatusOK {
		return nil, refusal(ticket, reply.StatusCode, data)
	}
	grant := new(Grant)
	if len(data) > wgconf.MaxSize || json.Unmarshal(data, grant) != nil {
		return nil, fault.New(fault.Unusable, "%s sent a reply that cannot be read: see its log", serverOf(ticket))
	}
	return grant, nil
}
