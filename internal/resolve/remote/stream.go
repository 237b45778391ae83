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

// streams takes the watches, and leaves all else to next.
type streams struct {
	transport *http.Transport
	next      http.RoundTripper
}

// newStreams lets a node's watches share one connection, which is pinged while it is quiet.
func newStreams(config *tls.Config, next http.RoundTripper) streams {
	return streams{next: next, transport: &http.Transport{
		TLSClientConfig: config.Clone(), ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{SendPingTimeout: 30 * time.Second},
		TLSHandshakeTimeout: 10 * time.Second, IdleConnTimeout: 5 * time.Second,
	}}
}

func (s streams) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Context().Value(streamKey{}) == nil {
		return s.next.RoundTrip(req)
	}
	reply, err := s.transport.RoundTrip(req)
	switch {
	case isTLSRefusal(err):
		return nil, err
	case err != nil:
		return nil, noAnswer(errors.New("the connection has failed")) // Go's error may quote what it read.
	}
	reply.Body = http.MaxBytesReader(nil, reply.Body, MaxReply)
	return reply, nil
}
