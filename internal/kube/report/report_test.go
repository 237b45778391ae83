package report

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/health"
	"github.com/keybridge-cni/keybridge/internal/kube"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

func savePod(t *testing.T, dir state.Dir, name string) state.Key {
	t.Helper()
	r := &state.Record{Attachment: state.Attachment{Key: state.Key{Network: "lab", ContainerID: name, IfName: "eth0"}, Phase: state.Ready}}
	r.NetNS.Path = "/run/netns/" + name
	r.Applied = &state.Revision{Tunnel: &spec.Tunnel{Spec: &spec.Spec{Servers: []spec.Server{{}}}}}
	r.Applied.Secret = new(state.Secret)
	r.Applied.Secret.PodUID = name
	save(t, dir, r)
	return r.Key
}

func save(t *testing.T, dir state.Dir, r *state.Record) {
	t.Helper()
	entry, err := dir.Create(t.Context(), r.Key)
	require.NoError(t, err)
	defer entry.Unlock()
	require.NoError(t, entry.Save(r))
}

func TestFrozenWorkerHoldsUpOnlyItsOwnPod(t *testing.T) {
	dir := state.Dir(t.TempDir())
	frozen, other := savePod(t, dir, "frozen"), savePod(t, dir, "other")
	r := New(kube.API{}, dir, slog.New(slog.DiscardHandler))
	waiting := make(chan struct{})
	r.condition = func(record *state.Record) (reconcile.Condition, error) {
		if record.Key == frozen {
			close(waiting)
			<-t.Context().Done()
		}
		return reconcile.Condition{Revoked: true}, nil
	}
	go r.Observe(frozen)
	<-waiting

	go r.Observe(other)
	select {
	case <-r.wake:
	case <-time.After(time.Minute):
		require.FailNow(t, "the other pod waits too")
	}
	assert.Equal(t, "TunnelCut", r.allPods()[other].unsent[0].Reason)
	require.NoError(t, r.send(t.Context(), r.allPods()[frozen]), "nothing is said of a pod before its first look")
}

func TestPodThatIsBeingRemovedHasNoDeadTunnel(t *testing.T) {
	dir := state.Dir(t.TempDir())
	leaving, staying := savePod(t, dir, "leaving"), savePod(t, dir, "staying")
	r := New(kube.API{}, dir, slog.New(slog.DiscardHandler))
	r.condition = func(record *state.Record) (reconcile.Condition, error) {
		if record.Key == leaving {
			record.Phase = state.Releasing
			save(t, dir, record)
		}
		return reconcile.Condition{Dead: true}, nil
	}
	r.Observe(leaving)
	r.Observe(staying)
	assert.NotContains(t, r.allPods(), leaving)
	assert.Equal(t, "TunnelDead", r.allPods()[staying].unsent[0].Reason)
}

func TestEventGivesTheTracesCause(t *testing.T) {
	now := snapshot{trace: reconcile.Trace{Blocked: true, Finding: "a datagram is dropped", Cure: "accept it"}}
	now.Unanswered = health.Silence
	said := events(snapshot{}, now, "", "")
	require.Len(t, said, 1)
	assert.Equal(t, "The tunnel is unanswered (its server does not answer): a datagram is dropped: accept it.", said[0].Message)
}
