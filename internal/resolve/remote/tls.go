package remote

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net/http"
	"os"
	"sync"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// PEM is given in place, or by its file, or not at all.
type PEM struct {
	Data []byte
	File string
}

func (p PEM) read() ([]byte, error) {
	if len(p.Data) > 0 || p.File == "" {
		return p.Data, nil
	}
	return os.ReadFile(p.File)
}

// TLS says whom a client trusts, and who it is.
type TLS struct {
	CA, Cert, Key PEM
	ServerName    string
}

// A Client keeps an HTTP client, with its connections, for as long as its TLS files say the same.
// The zero value is ready.
type Client struct {
	mu     sync.Mutex
	made   [4]string
	client *http.Client
}

// For reads the files, and returns a client with retries and a cap on replies. It uses no proxy of the environment's.
func (c *Client) For(t TLS) (*http.Client, error) {
	ca, caErr := t.CA.read()
	cert, certErr := t.Cert.read()
	key, keyErr := t.Key.read()
	if err := errors.Join(caErr, certErr, keyErr); err != nil {
		return nil, fault.Each(fault.BadConfig, "cannot read a TLS file: ", err)
	}
	content := [4]string{t.ServerName, string(ca), string(cert), string(key)}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.client != nil && c.made == content {
		return c.client, nil
	}
	config, err := t.config(ca, cert, key)
	if err != nil {
		return nil, err
	}
	c.client = NewClient(config)
	c.made = content
	return c.client, nil
}

func (t TLS) config(ca, cert, key []byte) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: t.ServerName}
	if ca != nil {
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(ca) {
			return nil, fault.New(fault.BadConfig, "the CA %q must hold certificates in PEM", t.CA.File)
		}
	}
	if cert != nil {
		pair, err := tls.X509KeyPair(cert, key)
		if err != nil {
			return nil, fault.New(fault.BadConfig, "the client's certificate and key must be a matching pair in PEM: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}

// sameHostOnly is needed because Go would carry a token in a custom header to wherever it is sent.
func sameHostOnly(req *http.Request, via []*http.Request) error {
	first := via[0].URL
	if req.URL.Hostname() != first.Hostname() || req.URL.Scheme != first.Scheme || len(via) > 2 {
		return fault.New(fault.TryAgain,
			"it redirects to %q, and credentials go to no other host: give the active server's address, or let standbys forward",
			req.URL.Host)
	}
	return nil
}
