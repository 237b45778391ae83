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
	// NoRetryHeader is on a reply that would be the same if the request were repeated at once.
	NoRetryHeader = "Keybridge-No-Retry"

	firstPause = 50 * time.Millisecond
	maxPause   = 2 * time.Second
)

// retry calls try until that asks for no repeat, and reports whether it has got so far before the deadline.
// The pause after a try is longer by what the server has asked for, which is atLeast.
func retry(ctx context.Context, try func() (again bool, atLeast time.Duration)) (finished bool) {
	pauses := backoff.ExponentialBackOff{InitialInterval: firstPause, RandomizationFactor: 0.5, Multiplier: 2, MaxInterval: maxPause}
	for {
		again, atLeast := try()
		if !again {
			return true
		}
		pause := atLeast + pauses.NextBackOff()
		if deadline, ok := ctx.Deadline(); ok {
			left := time.Until(deadline)
			if left < atLeast+firstPause {
				return false
			}
			pause = min(pause, left-firstPause/2) // One last try is worth more than a full pause.
		}
		select {
		case <-ctx.Done():
			return false
		case <-time.After(pause):
		}
	}
}

// Await repeats get while it fails with notYet, and returns that error at the deadline.
func Await(ctx context.Context, notYet error, get func() error) (err error) {
	retry(ctx, func() (bool, time.Duration) {
		before := err
		err = get()
		if before != nil && errors.Is(err, context.DeadlineExceeded) {
			err = notYet
		}
		return errors.Is(err, notYet), 0
	})
	return err
}

// withRetries repeats a request while its failure may be transient, and returns replies that are read whole.
func (t transport) withRetries(req *http.Request) (reply *http.Response, err error) {
	finished := retry(req.Context(), func() (bool, time.Duration) {
		reply, err = t.once(req) //nolint:bodyclose // It has been read whole.
		switch {
		case err == nil && !transient(req, reply):
			return false, 0
		case err == nil:
			err = describe(reply.StatusCode)
			return true, parseRetryAfter(reply.Header.Get("Retry-After"))
		case isTLSRefusal(err) || fault.CodeOf(err) != fault.Internal:
			return false, 0
		case !quotesNothing(err) && req.Context().Err() == nil:
			err = errors.New("the connection broke, or it does not speak HTTP") // Go would quote what it read.
		}
		return true, 0
	})
	if !finished {
		return nil, noAnswer(err)
	}
	return reply, err
}

func (t transport) once(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	if req.GetBody != nil {
		req.Body, _ = req.GetBody() // Every body is in memory.
	}
	reply, err := t.calls.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	data, err := io.ReadAll(io.LimitReader(reply.Body, MaxReply+1))
	if len(data) > MaxReply {
		err = fault.New(fault.Unusable, "its reply is over the limit of %d bytes", MaxReply)
	}
	if err != nil {
		return nil, err
	}
	reply.Body = io.NopCloser(bytes.NewReader(data))
	return reply, nil
}

// quotesNothing is true for the errors of the network, which hold nothing that a server has sent.
func quotesNothing(err error) bool {
	return errors.As(err, new(net.Error)) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

func noAnswer(cause error) error {
	return fault.New(fault.TryAgain, "no answer in time (%w): check that it runs, or raise timeout", cause)
}

func transient(req *http.Request, reply *http.Response) bool {
	switch reply.StatusCode {
	case http.StatusPreconditionFailed, http.StatusTooManyRequests,
		http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return reply.Header.Get(NoRetryHeader) == ""
	}
	// Nomad says so while it has no leader. For a login it may be a refusal, which is never repeated.
	return reply.StatusCode == http.StatusInternalServerError && req.Method == http.MethodGet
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
