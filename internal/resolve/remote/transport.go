package remote

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"time"
)

type streamKey struct{}

// Streaming marks the requests under ctx as watches. Each is made once, since a fleet must not retry
// in step, and its reply is read as it comes.
func Streaming(ctx context.Context) context.Context { return context.WithValue(ctx, streamKey{}, true) }

// A transport streams the watches. Every other request goes through the circuit breaker, and is retried.
type transport struct{ calls, watches *http.Transport }

// NewClient is [Client.For] for a configuration that is at hand.
func NewClient(config *tls.Config) *http.Client {
	calls := &http.Transport{TLSClientConfig: config, MaxIdleConnsPerHost: 16, IdleConnTimeout: 5 * time.Second}
	// A node's watches share one connection, which is pinged while it is quiet.
	watches := &http.Transport{
		TLSClientConfig: config.Clone(), ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{SendPingTimeout: 30 * time.Second},
		TLSHandshakeTimeout: 10 * time.Second, IdleConnTimeout: 5 * time.Second,
	}
	return &http.Client{Transport: transport{calls, watches}, CheckRedirect: sameHostOnly}
}

func (t transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Context().Value(streamKey{}) != nil {
		return t.stream(req)
	}
	outages, ok := req.Context().Value(outagesKey{}).(Outages)
	if !ok {
		return t.withRetries(req)
	}
	return WithBreaker(req.Context(), outages, req.URL.Host, func(ctx context.Context) (*http.Response, error) {
		return t.withRetries(req.WithContext(ctx))
	})
}

func (t transport) stream(req *http.Request) (*http.Response, error) {
	reply, err := t.watches.RoundTrip(req)
	switch {
	case isTLSRefusal(err):
		return nil, err
	case err != nil:
		return nil, noAnswer(errors.New("the connection has failed")) // Go's error may quote what it read.
	}
	reply.Body = http.MaxBytesReader(nil, reply.Body, MaxReply)
	return reply, nil
}
