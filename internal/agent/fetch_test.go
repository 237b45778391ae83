package agent

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/semaphore"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

func readyRecord() *state.Record {
	return &state.Record{Attachment: state.Attachment{Phase: state.Ready}, Applied: &state.Revision{
		Inputs: state.Inputs{Secret: &state.Secret{Version: "1"}},
		Tunnel: &spec.Tunnel{Spec: &spec.Spec{Servers: []spec.Server{{Name: "a"}, {Name: "b"}}}, Choices: spec.Choices{Server: "a"}},
	}}
}

func TestOnlyAChangeOfTheSecretOutdatesAFetch(t *testing.T) {
	for name, tt := range map[string]struct {
		change   func(*state.Record)
		outdated bool
	}{
		"a probed MTU":     {func(r *state.Record) { r.Tunnel().Choices.ProbedMTU = 1420 }, false},
		"a failover":       {func(r *state.Record) { r.Tunnel().Choices.Server = "b" }, false},
		"a status":         {func(r *state.Record) { r.Status = state.Status{Silent: time.Now(), LeaseEnds: 1} }, false},
		"a killed change":  {func(r *state.Record) { r.Pending = new(state.Revision) }, false},
		"a newer version":  {func(r *state.Record) { r.Applied.Secret.Version = "2" }, true},
		"a new key":        {func(r *state.Record) { r.Tunnel().Server().PublicKey = "new" }, true},
		"a revocation":     {func(r *state.Record) { r.Status.Revoked = true }, true},
		"a repeated ADD":   {func(r *state.Record) { r.Added = time.Now() }, true},
		"a DEL that began": {func(r *state.Record) { r.Phase = state.Releasing }, true},
	} {
		now := readyRecord()
		tt.change(now)
		assert.Equal(t, tt.outdated, isOutdated(readyRecord(), now), name)
	}
}

// A scripted store gives each request the outcome of a function.
type scripted struct {
	store.Store
	fetch func(context.Context) error
}

func (s scripted) Fetch(ctx context.Context, _ store.Ref) (store.Item, error) {
	return store.Item{}, s.fetch(ctx)
}

func clientOf(fetch func(context.Context) error) *client {
	return &client{Lookup: resolve.Lookup{Store: scripted{fetch: fetch}, Timeout: 10 * time.Second}, requests: semaphore.NewWeighted(1), outages: new(outages)}
}

func TestSecretIsDeletedOnlyIfItStaysAway(t *testing.T) {
	for away, deleted := range map[time.Duration]bool{1200 * time.Millisecond: false, 1300 * time.Millisecond: true} {
		synctest.Test(t, func(t *testing.T) {
			back := time.Now().Add(away)
			c := clientOf(func(context.Context) error {
				if time.Now().Before(back) {
					return store.Gone("gone")
				}
				return nil
			})
			got, err := c.fetch(t.Context(), readyRecord().Applied.Secret, false)
			assert.Equal(t, deleted, got.isLost)
			assert.Equal(t, deleted, err != nil)
		})
	}
}

func TestHungStoreIsGivenUpForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := clientOf(func(ctx context.Context) error {
			<-ctx.Done()
			return fault.New(fault.TryAgain, "no answer")
		})
		fetchTakes := func() time.Duration {
			began := time.Now()
			_, err := c.fetch(t.Context(), readyRecord().Applied.Secret, false)
			require.ErrorContains(t, err, "no answer")
			return time.Since(began)
		}
		assert.Equal(t, c.Timeout, fetchTakes())
		assert.Equal(t, 250*time.Millisecond, fetchTakes())
		time.Sleep(outageLasts)
		assert.Equal(t, c.Timeout, fetchTakes())
	})
}
