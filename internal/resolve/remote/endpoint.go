// Package remote is how keybridge talks to a server over HTTP: configured from the conflist
// alone, within one deadline, and without a credential going anywhere else.
package remote

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

const maxCredential = 64 << 10

// Endpoint is a server's address with its TLS files.
type Endpoint struct {
	Address                               string
	caFile, certFile, keyFile, serverName string
}

// ReadEndpoint reads the keys that every server has. Without a fallback, address is required.
func ReadEndpoint(o *strictjson.Object, fallback string) Endpoint {
	e := Endpoint{
		Address: strings.TrimSuffix(o.String("address", fallback), "/"),
		caFile:  o.Path("caFile", ""), certFile: o.Path("certFile", ""), keyFile: o.Path("keyFile", ""),
		serverName: o.String("serverName", ""),
	}
	allowHTTP := o.Bool("allowHTTP")
	u, err := url.Parse(e.Address)
	switch {
	case err != nil || !isOrigin(u, e.Address):
		o.Invalid("address", "must be like https://host:port, without a user or a path")
	case u.Scheme == "http" && e.caFile+e.certFile != "":
		o.Invalid("address", "is plain HTTP, so the TLS files would have no effect: use https")
	case u.Scheme == "http" && !allowHTTP && !isLoopback(u.Hostname()):
		o.Invalid("address", "plain HTTP would put tokens and keys on the network in clear: use https, or set allowHTTP")
	}
	if (e.certFile == "") != (e.keyFile == "") {
		o.Invalid("certFile", "goes together with keyFile: give both")
	}
	return e
}

// isOrigin reports whether a URL, as it was written, is a scheme of HTTP and a host, and nothing more.
func isOrigin(u *url.URL, written string) bool {
	isHTTP := u.Scheme == "http" || u.Scheme == "https"
	return isHTTP && u.Hostname() != "" && u.User == nil && written == u.Scheme+"://"+u.Host
}

func isLoopback(host string) bool {
	addr, err := netip.ParseAddr(host)
	return host == "localhost" || err == nil && addr.IsLoopback()
}

// TLS returns the endpoint's files.
func (e Endpoint) TLS() TLS {
	return TLS{CA: PEM{File: e.caFile}, Cert: PEM{File: e.certFile}, Key: PEM{File: e.keyFile}, ServerName: e.serverName}
}

// ReadCredential reads a token from the file that a key names. It is read for every call, so
// that it can be replaced.
func ReadCredential(key, path string) (secret.Value, error) {
	f, err := os.Open(path)
	if err != nil {
		return secret.Value{}, fault.New(fault.BadConfig, "%s: %w", key, err)
	}
	defer f.Close()
	data, err := io.ReadAll(transform.NewReader(io.LimitReader(f, maxCredential+1), unicode.BOMOverride(transform.Nop)))
	token := strings.TrimSpace(string(data))
	isOneWord := token != "" && !strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' })
	if err != nil || len(data) > maxCredential || !isOneWord {
		return secret.Value{}, fault.New(fault.BadConfig, "%s: %q must hold the credential and nothing else", key, path)
	}
	return secret.NewValue(token), nil
}

// Failure explains a request to server that got no reply.
func Failure(server string, err error) error {
	if inner, ok := errors.AsType[*url.Error](err); ok {
		err = inner.Err
	}
	switch {
	case fault.CodeOf(err) != fault.Internal:
		return fmt.Errorf("%s: %w", server, err)
	case errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled):
		return fmt.Errorf("%s: %w", server, noAnswer(err))
	case isTLSRefusal(err):
		return fault.New(fault.BadConfig, "%s: TLS failed; check the address, the CA and the client's certificate: %w", server, err)
	}
	// What a decoder says may quote the reply.
	return fault.New(fault.Internal, "%s sent a reply that cannot be read: check the address", server)
}

// Refusal explains a reply with an error status. said is the server's own text, from which the
// credentials are removed.
func Refusal(server string, status int, said, cure string, credentials ...secret.Value) error {
	for _, credential := range credentials {
		if credential.Reveal() != "" {
			said = strings.ReplaceAll(said, credential.Reveal(), credential.String())
		}
	}
	code := fault.Denied
	if status >= http.StatusInternalServerError {
		code, cure = fault.TryAgain, "see its log"
	}
	return fault.New(code, "%s answers %d (%.200s): %s", server, status, strings.Join(strings.Fields(said), " "), cure)
}

// Request is for [Send].
type Request struct {
	// Server names the server in errors.
	Server      string
	Method, URL string
	// Header may have empty values, which are not sent.
	Header http.Header
	// Object, unless it is nil, is sent as JSON.
	Object any
}

// Send makes one request. The servers' own client libraries would add more than a millisecond
// to every start of the plugin, also on nodes that use none of them.
func Send(ctx context.Context, client *http.Client, r Request) (*http.Response, error) {
	var body []byte
	if r.Object != nil {
		body, _ = json.Marshal(r.Object) // It is made of maps and strings.
	}
	req, err := http.NewRequestWithContext(ctx, r.Method, r.URL, bytes.NewReader(body))
	if err != nil {
		return nil, fault.New(fault.BadConfig, "%s: its address is not a URL", r.Server)
	}
	maps.DeleteFunc(r.Header, func(_ string, values []string) bool { return values[0] == "" })
	req.Header = r.Header
	reply, err := client.Do(req)
	if err != nil {
		return nil, Failure(r.Server, err)
	}
	return reply, nil
}
