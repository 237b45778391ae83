package remote

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

const (
	// MaxReply is above the largest secret however it is escaped, and a Nomad allocation with its job.
	MaxReply = 16 << 20

	firstPause = 50 * time.Millisecond
	maxPause   = 2 * time.Second
)

// A schedule spaces out the tries of one operation, and ends before its deadline.
type schedule struct {
	backoff.ExponentialBackOff
	ctx context.Context
	// atLeast is what the server has asked to be left alone for.
	atLeast time.Duration
}

func newSchedule(ctx context.Context) *schedule {
	return &schedule{ctx: ctx, ExponentialBackOff: backoff.ExponentialBackOff{
		InitialInterval: firstPause, RandomizationFactor: 0.5, Multiplier: 2, MaxInterval: maxPause,
	}}
}

func (s *schedule) NextBackOff() time.Duration {
	pause := s.atLeast + s.ExponentialBackOff.NextBackOff()
	deadline, ok := s.ctx.Deadline()
	if !ok {
		return pause
	}
	left := time.Until(deadline)
	if left < s.atLeast+firstPause {
		return backoff.Stop
	}
	return min(pause, left-firstPause/2) // One last try is worth more than a full pause.
}

// repeat calls try until that returns false, or the schedule ends. It reports whether try has had the last word.
func (s *schedule) repeat(try func() (again bool)) (finished bool) {
	_, gaveUp := backoff.Retry(s.ctx, func() (struct{}, error) {
		if try() {
			return struct{}{}, errAgain
		}
		return struct{}{}, nil
	}, backoff.WithBackOff(s), backoff.WithMaxElapsedTime(0))
	return gaveUp == nil
}

var errAgain = errors.New("try again")

// Await repeats get while it fails with notYet, and returns that error at the deadline.
func Await(ctx context.Context, notYet error, get func() error) (err error) {
	newSchedule(ctx).repeat(func() bool {
		before := err
		err = get()
		if before != nil && errors.Is(err, context.DeadlineExceeded) {
			err = notYet
		}
		return errors.Is(err, notYet)
	})
	return err
}

// retrying repeats a request while its failure may pass, and returns replies that are read whole.
type retrying struct {
	next http.RoundTripper
}

func (t retrying) RoundTrip(req *http.Request) (*http.Response, error) {
	var body []byte
	if req.Body != nil {
		defer req.Body.Close()
		var err error
		body, err = io.ReadAll(req.Body)
		if err != nil {
			return nil, err
		}
	}
	var reply *http.Response
	var err error
	tries := newSchedule(req.Context())
	finished := tries.repeat(func() bool {
		reply, err = t.once(req, body) //nolint:bodyclose // It has been read whole.
		tries.atLeast = 0
		switch {
		case err == nil && !transient(req, reply.StatusCode):
			return false
		case err == nil:
			tries.atLeast = parseRetryAfter(reply.Header.Get("Retry-After"))
			err = describe(reply.StatusCode)
		case isTLSRefusal(err) || fault.CodeOf(err) != fault.Internal:
			return false
		case !quotesNothing(err) && req.Context().Err() == nil:
			err = errors.New("the connection broke, or it does not speak HTTP") // Go would quote what it read.
		}
		return true
	})
	if !finished {
		return nil, noAnswer(err)
	}
	if err != nil {
		return nil, err
	}
	return reply, nil
}

func (t retrying) once(req *http.Request, body []byte) (*http.Response, error) {
	req = req.Clone(req.Context())
	if len(body) > 0 {
		req.Body = io.NopCloser(bytes.NewReader(body))
	} else {
		req.Body = nil
	}
	// Then Go unpacks the reply before the cap is applied, and not the caller after it.
	req.Header.Del("Accept-Encoding")
	reply, err := t.next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	data, err := io.ReadAll(io.LimitReader(reply.Body, MaxReply+1))
	if len(data) > MaxReply {
		return nil, fault.New(fault.Unusable, "its reply is over the limit of %d bytes", MaxReply)
	}
	whole := *reply
	whole.Body = io.NopCloser(bytes.NewReader(data))
	return &whole, err
}

// quotesNothing is true for the errors of the network, which hold nothing that a server has sent.
func quotesNothing(err error) bool {
	return errors.As(err, new(net.Error)) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

func noAnswer(cause error) error {
	return fault.New(fault.TryAgain, "no answer in time (%w): check that it runs, or raise timeout", cause)
}

func transient(req *http.Request, status int) bool {
	switch status {
	case http.StatusPreconditionFailed, http.StatusTooManyRequests,
		http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	}
	// Nomad says so while it has no leader. For a login it may be a refusal, which is never repeated.
	return status == http.StatusInternalServerError && req.Method == http.MethodGet
}

func describe(status int) error {
	if status == http.StatusServiceUnavailable {
		return errors.New("status 503: sealed, or not ready")
	}
	return fmt.Errorf("status %d: %s", status, http.StatusText(status))
}

func parseRetryAfter(value string) time.Duration {
	seconds, err := strconv.ParseUint(value, 10, 31)
	if err == nil {
		return time.Duration(seconds) * time.Second
	}
	if at, err := http.ParseTime(value); err == nil {
		return max(time.Until(at), 0)
	}
	return 0
}

// isTLSRefusal is true when either side has rejected the other, which no retry will change.
func isTLSRefusal(err error) bool {
	op, isOp := errors.AsType[*net.OpError](err)
	return isOp && op.Op == "remote error" || errors.As(err, new(*tls.CertificateVerificationError)) ||
		errors.As(err, new(tls.RecordHeaderError)) || errors.Is(err, http.ErrSchemeMismatch)
}
