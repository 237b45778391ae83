package gateway

import (
	"context"
	"crypto/tls"
	"hash/maphash"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/time/rate"
)

// What a caller on the Internet can take of the gateway.
const (
	maxConnections = 4096
	// maxWaitingNodes of those may wait for a change.
	maxWaitingNodes = 3072
	// A source is an IPv4 address or an IPv6 /64. Sources share sourceBuckets limits by a hash, so that many take no more memory than few.
	sourceConnections, sourceRate, sourceBurst = 64, 200, 400
	sourceBuckets                              = 4096
	// These count one ticket's enrolments.
	ticketRate, ticketBurst = 5000, 20_000
	maxHeader               = 4 << 10
	// requestTimeout is for the TLS handshake, and again for the request and for its reply.
	requestTimeout = 5 * time.Second
)

// enrolmentServer answers one request on each connection, over HTTP/1.1 alone.
func (g *Gateway) enrolmentServer(listener net.Listener) (*http.Server, net.Listener, error) {
	certificate, err := g.db.identity.certificate()
	server := &http.Server{
		Handler: http.HandlerFunc(g.serveNode), ReadTimeout: requestTimeout, WriteTimeout: requestTimeout, MaxHeaderBytes: maxHeader,
		DisableGeneralOptionsHandler: true, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
	}
	server.SetKeepAlivesEnabled(false)
	server.ConnContext = func(ctx context.Context, conn net.Conn) context.Context {
		return context.WithValue(ctx, countedConnKey{}, conn.(*tls.Conn).NetConn())
	}
	limited := &sourceListener{Listener: netutil.LimitListener(listener, maxConnections), seed: maphash.MakeSeed()}
	warn := rate.Sometimes{Interval: time.Second}
	limited.onDrop = func(from netip.Addr) {
		g.metrics.dropped.Inc()
		warn.Do(func() { g.log.Warn("refused", "outcome", "too-many-connections", "from", from) })
	}
	return server, tls.NewListener(limited, &tls.Config{
		MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{certificate}, SessionTicketsDisabled: true,
	}), err
}

// A sourceListener closes a connection, before any TLS, if its source has too many or comes too often.
type sourceListener struct {
	net.Listener
	onDrop  func(from netip.Addr)
	seed    maphash.Seed
	buckets [sourceBuckets]struct {
		open    atomic.Int32
		limiter *rate.Limiter
	}
}

func (l *sourceListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		from := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap()
		source, _ := from.Prefix(min(from.BitLen(), 64))
		b := &l.buckets[maphash.Comparable(l.seed, source)%sourceBuckets]
		if b.limiter == nil {
			b.limiter = rate.NewLimiter(sourceRate, sourceBurst)
		}
		if b.open.Load() < sourceConnections && b.limiter.Allow() {
			b.open.Add(1)
			return countedConn{conn, sync.OnceFunc(func() { b.open.Add(-1) })}, nil
		}
		_ = conn.Close()
		l.onDrop(from)
	}
}

type countedConn struct {
	net.Conn
	release func()
}

type countedConnKey struct{}

// stopCounting takes a request that waits out of its source's limit. Many nodes may be behind one address.
func stopCounting(req *http.Request) { req.Context().Value(countedConnKey{}).(countedConn).release() }

func (c countedConn) Close() error {
	defer c.release()
	return c.Conn.Close()
}
