package cni

import (
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/state"
)

func TestPlanAdd(t *testing.T) {
	first := addFacts{wantsTunnel: true, delegates: true, ifName: "eth0", tunnelName: "wg0"}
	again := first
	again.phase, again.hadTunnel, again.sameInterface, again.link, again.tunnel, again.tunnelNameTaken = state.Ready, true, true, ours, ours, true
	tests := []struct {
		name   string
		base   addFacts
		change func(*addFacts)
		want   addPlan
		code   fault.Code
	}{
		{"first", first, func(*addFacts) {}, addPlan{makeInterface, false}, 0},
		{"first, plain, beside another's tunnel", first, func(f *addFacts) { f.wantsTunnel, f.tunnel = false, foreign }, addPlan{makeInterface, false}, 0},
		{"first, chained", first, func(f *addFacts) { f.delegates, f.link = false, unlabelled }, addPlan{replaceInterface, false}, 0},
		{"another's tunnel", first, func(f *addFacts) { f.tunnel = foreign }, addPlan{}, fault.BadConfig},
		{"another's interface", first, func(f *addFacts) { f.link = foreign }, addPlan{}, fault.BadArgs},
		{"another plugin's interface", first, func(f *addFacts) { f.link = unlabelled }, addPlan{}, fault.BadArgs},
		{"the tunnel's name is taken", first, func(f *addFacts) { f.tunnelNameTaken = true }, addPlan{}, fault.BadConfig},
		{"the tunnel's name is the interface's", first, func(f *addFacts) { f.tunnelName = "eth0" }, addPlan{}, fault.BadConfig},
		{"killed before the kill switch", first, func(f *addFacts) { f.phase, f.hadTunnel = state.Adding, true }, addPlan{replaceInterface, false}, 0},
		{"the same, now plain", first, func(f *addFacts) { f.phase, f.hadTunnel, f.wantsTunnel = state.Adding, true, false }, addPlan{replaceInterface, false}, 0},

		{"repeated", again, func(*addFacts) {}, addPlan{keepInterface, true}, 0},
		{"repeated, with another address", again, func(f *addFacts) { f.sameInterface = false }, addPlan{replaceInterface, true}, 0},
		{"repeated, the interface deleted", again, func(f *addFacts) { f.link = absent }, addPlan{replaceInterface, true}, 0},
		{"repeated, the link unlabelled and the firewall flushed", again, func(f *addFacts) { f.tunnel = absent }, addPlan{keepInterface, true}, 0},
		{"repeated, now with a secret", again, func(f *addFacts) { f.hadTunnel, f.tunnel, f.tunnelNameTaken = false, absent, false }, addPlan{keepInterface, true}, 0},
		{"after a killed ADD", again, func(f *addFacts) { f.phase, f.link = state.Adding, unlabelled }, addPlan{replaceInterface, true}, 0},
		{"after a killed DEL", again, func(f *addFacts) { f.phase = state.Releasing }, addPlan{replaceInterface, true}, 0},
		{"the state lost", again, func(f *addFacts) { f.phase, f.hadTunnel = "", false }, addPlan{replaceInterface, true}, 0},
		{"repeated, the interface another's", again, func(f *addFacts) { f.link = foreign }, addPlan{repeated: true}, fault.BadArgs},
		{"repeated, the tunnel another's", again, func(f *addFacts) { f.tunnel = foreign }, addPlan{repeated: true}, fault.BadConfig},
		{"without its secret", again, func(f *addFacts) { f.wantsTunnel = false }, addPlan{repeated: true}, fault.Denied},
		{"without its secret or its state", again, func(f *addFacts) { f.wantsTunnel, f.phase, f.hadTunnel = false, "", false }, addPlan{repeated: true}, fault.Denied},
		{"without its secret, the tunnel gone", again, func(f *addFacts) { f.wantsTunnel, f.tunnel = false, absent }, addPlan{repeated: true}, fault.Denied},
		{"without its secret, the tunnel another's", again, func(f *addFacts) { f.wantsTunnel, f.tunnel = false, foreign }, addPlan{repeated: true}, fault.Denied},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			tt.change(&tt.base)
			plan, err := planAdd(tt.base)
			if tt.code == 0 {
				require.NoError(t, err)
				assert.Equal(t, tt.want, plan)
				return
			}
			assert.Equal(t, tt.code, fault.CodeOf(err))
			assert.Equal(t, tt.want.repeated, plan.repeated)
		})
	}
}

func TestPlanDel(t *testing.T) {
	tests := []struct {
		name   string
		change func(*delFacts)
		want   delPlan
	}{
		{"attached", func(*delFacts) {}, delPlan{inNamespace, true}},
		{"plain", func(f *delFacts) { f.tunnel, f.hadTunnel = absent, false }, delPlan{inNamespace, false}},
		{"chained", func(f *delFacts) { f.delegates, f.link = false, unlabelled }, delPlan{skipDelegate, true}},
		{"tunnel and firewall gone, routes left", func(f *delFacts) { f.tunnel = absent }, delPlan{inNamespace, true}},
		{"another's tunnel", func(f *delFacts) { f.tunnel = foreign }, delPlan{inNamespace, false}},
		{"another's interface", func(f *delFacts) { f.link = foreign }, delPlan{withoutNamespace, true}},
		{"interface gone", func(f *delFacts) { f.link = absent }, delPlan{inNamespace, true}},
		{"namespace gone", func(f *delFacts) { f.namespace, f.link, f.tunnel = false, absent, absent }, delPlan{withoutNamespace, false}},
		{"ipMasq", func(f *delFacts) { f.hostRules = true }, delPlan{inNamespace, true}},
		{"ipMasq, interface gone", func(f *delFacts) { f.hostRules, f.link = true, absent }, delPlan{throughDecoy, true}},
		{"ipMasq, another's interface", func(f *delFacts) { f.hostRules, f.link = true, foreign }, delPlan{throughDecoy, true}},
		{"killed ADD", func(f *delFacts) { f.history, f.link = addUnfinished, unlabelled }, delPlan{inNamespace, true}},
		{"record lost", func(f *delFacts) { f.history, f.hadTunnel = recordLost, false }, delPlan{inNamespace, true}},
		{"state lost", func(f *delFacts) { f.history, f.hadTunnel = noTrace, false }, delPlan{inNamespace, true}},
		{"after an ADD that was refused for this interface", func(f *delFacts) {
			*f = delFacts{namespace: true, link: unlabelled, delegates: true, hostRules: true}
		}, delPlan{withoutNamespace, false}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			facts := delFacts{history: addFinished, namespace: true, link: ours, tunnel: ours, hadTunnel: true, delegates: true}
			tt.change(&facts)
			assert.Equal(t, tt.want, planDel(facts))
		})
	}
}

func TestMayHoldLease(t *testing.T) {
	tests := []struct {
		name         string
		history      history
		silent, want bool
	}{
		{"it refuses DEL after a whole ADD", addFinished, false, true},
		{"it hangs in DEL after a whole ADD", addFinished, true, true},
		{"it refused its ADD too", addUnfinished, false, false},
		{"it hung in its ADD too", addUnfinished, true, true},
		{"no record to count in", recordLost, true, false},
		{"no ADD", noTrace, true, false},
	}
	for _, tt := range tests {
		assert.Equal(t, tt.want, mayHoldLease(tt.history, tt.silent), tt.name)
	}
}

func TestOnlyTheFirstTwoFailedDelsAreReported(t *testing.T) {
	req := Request{Config: &config.Config{Name: "vpn", StateDir: t.TempDir()}, ContainerID: "a", IfName: "eth0", Log: slog.New(slog.DiscardHandler)}
	c := req.newCall()
	defer c.Close()
	var err error
	c.Entry, err = c.Dir.Create(t.Context(), req.key())
	require.NoError(t, err)
	c.Record = recordFromRequest(req)
	require.ErrorIs(t, c.afterFailure(t.Context(), addFinished, assert.AnError), assert.AnError)
	require.ErrorIs(t, c.afterFailure(t.Context(), addFinished, assert.AnError), assert.AnError)
	require.NoError(t, c.afterFailure(t.Context(), addFinished, assert.AnError))
	assert.FileExists(t, filepath.Join(c.Entry.Path, state.RecordFile), "GC needs the record")
}
