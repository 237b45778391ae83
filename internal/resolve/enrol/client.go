package enrol

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// Ask sends a request to a ticket's gateway. The token leaves only once the gateway has proved its key.
func Ask(ctx context.Context, ticket wgconf.Ticket, r Request) (*Grant, error) {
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
