package integration

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/agent"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file has the model test's calls, and what each may have changed.

// A modelCall is one run of the plugin or of keybridgectl.
type modelCall struct {
	verb           string
	cmd            *exec.Cmd
	stdout, stderr strings.Builder
}

func (c *modelCall) wasKilled() bool { return !c.cmd.ProcessState.Exited() }
func (c *modelCall) succeeded() bool { return c.cmd.ProcessState.Success() }

// run runs calls side by side, for these slots. One time in three it kills the first at a random moment.
func (m *model) run(slots []*slot, calls ...*modelCall) {
	kill, when, family := m.random.IntN(3) == 0, m.random.Float64(), m.random.IntN(2) == 0
	for _, s := range slots {
		s.locked(func() { s.called = true })
		defer s.locked(func() { s.called = false })
	}
	start := time.Now()
	for _, c := range calls {
		c.cmd.Stdout, c.cmd.Stderr = &c.stdout, &c.stderr
		c.cmd.WaitDelay = time.Second
		m.Node.Must(c.cmd.Start)
	}
	if kill {
		time.Sleep(time.Duration(when * float64(min(m.took[calls[0].verb], time.Second))))
		victims := []int{calls[0].cmd.Process.Pid}
		if family {
			victims = descendants(victims[0])
		}
		for _, pid := range victims {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
	}
	for _, c := range calls {
		_ = c.cmd.Wait()
		if c.wasKilled() {
			m.count("killed")
		} else {
			m.took[c.verb] = time.Since(start)
		}
		output := c.stderr.String() + c.stdout.String()
		_, _ = m.Write([]byte(output))
		require.NotContains(m, output, "goroutine ")
		words := strings.Join(strings.Fields(output), " ")
		m.trace = append(m.trace, fmt.Sprintf("    %s: %v after %v: %.700s", c.verb, c.cmd.ProcessState, time.Since(start), words))
	}
}

func (m *model) addCall(s *slot, j job, more ...string) *modelCall {
	if s.w == nil {
		s.w = m.Workload()
	}
	s.w.SetArgs(j.args(append(more, fmt.Sprint("KEYBRIDGE_SHARE=", s.isMember))...)...)
	m.trace = append(m.trace, fmt.Sprint("    ", s.w.ContainerID, s.w.Args))
	return &modelCall{verb: "ADD", cmd: m.network.Command("ADD", s.w)}
}

func (m *model) delCall(s *slot) *modelCall {
	s.stop()
	return &modelCall{verb: "DEL", cmd: m.network.Command("DEL", s.w)}
}

func (m *model) syncCall(args ...string) *modelCall {
	return &modelCall{verb: "sync", cmd: m.CtlCommand(append([]string{"sync", "--json"}, args...)...)}
}

func (m *model) anyJob(s *slot) job {
	secrets := append([]string{s.name, s.name}, ticketSecrets...)
	return job{secret: secrets[m.random.IntN(len(secrets))], bypass: m.random.IntN(3) == 0}
}

// add repeats the last ADD, or makes the first.
func (m *model) add(s *slot) {
	if !s.attached {
		s.inForce = job{secret: s.name}
	}
	m.checkedAdd(s, m.addCall(s, s.inForce))
}

// addOther asks for another secret or other settings, and may wait.
func (m *model) addOther(s *slot) {
	j := m.anyJob(s)
	var more []string
	switch m.random.IntN(6) {
	case 0, 1:
		more = []string{"KEYBRIDGE_WAIT=400ms"}
	case 2:
		more = []string{"KEYBRIDGE_INBOUND=80/tcp", "KEYBRIDGE_MTU=1320"}
	case 3:
		more = []string{fmt.Sprintf("MAC=02:00:00:00:%02x:%02x", m.random.IntN(256), m.random.IntN(256))}
	}
	s.promiseOnly(j.withoutBypass(destinations))
	m.checkedAdd(s, m.addCall(s, j, more...))
}

// addInVain gives nothing up, whatever it asks for and wherever it is killed.
func (m *model) addInVain(s *slot) {
	j := m.anyJob(s)
	j.bypass = true
	more := "IP=192.0.2.77"
	if m.random.IntN(3) > 0 {
		j.secret = deadSecret
		more = "KEYBRIDGE_WAIT=100ms"
	}
	call := m.addCall(s, j, more)
	m.checkedAdd(s, call)
	require.False(m, call.succeeded())
}

func (m *model) checkedAdd(s *slot, call *modelCall) {
	var before snapshot
	if s.attached {
		before = takeSnapshot(m.Lab, s.w)
	}
	m.run([]*slot{s}, call)
	if s.attached && !s.halfReplaced && !call.wasKilled() && !call.succeeded() {
		m.requireUnchanged(s, before)
		m.count("failed ADDs compared")
	}
	m.afterAdd(s, call)
}

// afterAdd learns what is in force. A killed ADD may have been promoted or not.
func (m *model) afterAdd(s *slot, call *modelCall) {
	if call.succeeded() {
		s.halfReplaced = false
		s.start()
	}
	if !s.attached {
		return
	}
	r := recordOf(m.Lab, s.w)
	s.halfReplaced = r.Phase != state.Ready
	hasBypass := slices.ContainsFunc(r.Applied.Settings, func(c settings.Choice) bool { return c.Name == settings.Bypass })
	s.inForce = job{r.Applied.Secret.Name, hasBypass}
	require.NotEqual(m, deadSecret, s.inForce.secret)
}

// requireUnchanged holds a failed call to all that nothing else can have changed meanwhile.
func (m *model) requireUnchanged(s *slot, before snapshot) {
	after := takeSnapshot(m.Lab, s.w)
	require.Equal(m, before.Applied.Settings, after.Applied.Settings, s.name)
	require.Equal(m, before.Applied.Secret.Ref, after.Applied.Secret.Ref, s.name)
	// Without room, a rollback cannot be saved.
	if m.ends["room"] != nil && after.Pending != nil {
		return
	}
	require.Equal(m, before.Phase, after.Phase, s.name)
	require.Equal(m, before.Interface, after.Interface, s.name)
	if before.Pending != nil {
		return
	}
	require.Nil(m, after.Pending, s.name)
	// The agent commits changes of its own, and any call may repair what was broken before it.
	if m.ends["agent"] != nil && !state.SameRevision(before.Applied, after.Applied) {
		return
	}
	// A rollback also saves the digests that an earlier change has had no room or time for.
	hadDigests := before.Applied.Installed != (state.Digests{})
	if !hadDigests {
		after.Applied.Installed = state.Digests{}
	}
	require.Equal(m, before.Applied, after.Applied, s.name)
	if before.PublicKey != "" && before.KillSwitch != nil && hadDigests {
		require.Equal(m, before, after, s.name)
		m.count("failed calls compared in full")
	}
}

func (m *model) del(s *slot) {
	if s.w != nil {
		m.run(nil, m.delCall(s))
	}
}

func (m *model) gc(stale *slot) {
	stale.stop()
	valid := []types.GCAttachment{}
	for _, s := range m.slots {
		if s.w != nil && s != stale {
			valid = append(valid, types.GCAttachment{ContainerID: s.w.ContainerID, IfName: s.w.IfName})
		}
	}
	m.run(nil, &modelCall{verb: "GC", cmd: m.network.Command("GC", nil, JSON{"cni.dev/valid-attachments": valid})})
}

// remove is a DEL that nothing disturbs.
func (m *model) remove(s *slot) {
	s.stop()
	if s.w == nil {
		return
	}
	require.NoError(m, m.network.Del(s.w))
	require.Empty(m, s.w.Contents())
	s.w.Destroy()
	s.w = nil
}

// sync compares one slot, if its outcome is a problem and no change.
func (m *model) sync(s *slot) {
	compared := s.attached && !s.halfReplaced
	var before snapshot
	if compared {
		before = takeSnapshot(m.Lab, s.w)
	}
	call := m.syncCall()
	m.run(m.slots, call)
	if call.wasKilled() {
		return
	}
	for _, s := range m.slots {
		s.locked(func() { s.flushed = false })
	}
	var outcomes []agent.Outcome
	require.NoError(m, json.Unmarshal([]byte(call.stdout.String()), &outcomes))
	for _, o := range outcomes {
		if compared && o.Key == keyOf(s.w) && o.Problem != "" && len(o.Changed) == 0 {
			m.requireUnchanged(s, before)
			m.count("failed syncs compared")
		}
	}
}

// allowNarrower confirms the whole secret, as an operator would who has just written it.
func (m *model) allowNarrower(s *slot) {
	if s.w == nil {
		return
	}
	m.storeWhole(s)
	s.promiseOnly(s.protectedBy(s.inForce))
	m.run([]*slot{s}, m.syncCall("--allow-narrower", s.w.ContainerID))
}

func (m *model) next(s *slot) {
	if s.w != nil {
		m.run([]*slot{s}, m.syncCall("--next", s.w.ContainerID))
	}
}

// overlap starts two calls on one workload together.
func (m *model) overlap(s *slot) {
	j := m.anyJob(s)
	s.promiseOnly(j.withoutBypass(destinations))
	add := m.addCall(s, j)
	var other *modelCall
	switch m.random.IntN(4) {
	case 0:
		other = m.delCall(s)
	case 1:
		other = m.addCall(s, j)
	case 2:
		other = m.syncCall("--next", s.w.ContainerID)
	default:
		other = m.syncCall()
	}
	calls := []*modelCall{add, other}
	m.random.Shuffle(2, func(i, j int) { calls[i], calls[j] = calls[j], calls[i] })
	m.run([]*slot{s}, calls...)
	if other.verb != "DEL" {
		m.afterAdd(s, add)
	} else if add.succeeded() && other.succeeded() {
		m.requireWholeOrGone(s)
	}
}

// requireWholeOrGone is for an ADD and a DEL, of which one has run after the other.
func (m *model) requireWholeOrGone(s *slot) {
	after := takeSnapshot(m.Lab, s.w)
	if after.Applied == nil {
		require.Empty(m, s.w.Contents(), s.name)
		return
	}
	require.NotEmpty(m, after.Interface, s.name)
	require.NotEmpty(m, after.KillSwitch, s.name)
	require.Contains(m, m.Leases(), strings.TrimSuffix(after.Interface[0], "/16"), s.name)
}
