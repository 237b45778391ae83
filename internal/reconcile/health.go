package reconcile

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const (
	// A tunnel is unanswered after silenceLimit. WireGuard starts a handshake after 15 s of unanswered
	// data, and repeats it every 5 s, so by then three have failed, and it has been calling for callingLimit.
	silenceLimit, callingLimit = 27 * time.Second, 10 * time.Second
	// slack covers the kernel's clock tick in a note on the traffic.
	slack = 50 * time.Millisecond
	// WireGuard gives up a session after sessionLife.
	sessionLife = 180 * time.Second
)

// Condition says whether a tunnel works.
type Condition struct {
	Cut, Dead bool
	// Unanswered says why the tunnel counts as that.
	Unanswered string
	// Answered is set once the tunnel has had a handshake, or has nobody to call for one.
	Answered bool
}

// Works is also true of a tunnel that has not been tried.
func (c Condition) Works() bool { return !c.Cut && !c.Dead && c.Unanswered == "" }

// Condition looks at the tunnel of an attachment whose namespace has been entered. The device is nil if it cannot be asked.
func (a *Attachment) Condition() (Condition, *wgtypes.Device) {
	r := a.Record
	t := cmp.Or(a.running(), r.Pending)
	d, err := a.link(t).Device()
	if err != nil {
		return Condition{Cut: r.Cut, Dead: true}, nil
	}
	c := Condition{Cut: r.Cut, Dead: !r.Cut && !wireguard.HasKeysOf(d, t.Server())}
	c.Answered = len(t.Called()) == 0 || slices.ContainsFunc(d.Peers, func(p wgtypes.Peer) bool { return !p.LastHandshakeTime.IsZero() })
	switch {
	case c.Cut || c.Dead:
	case a.unrouted(t).IsValid():
		c.Unanswered = "there is no route to its endpoint"
	case a.isSilent(t, d):
		c.Unanswered = "its server does not answer"
	case r.Findings.ProbeFails && t.Spec.Probe.IsValid() && a.Dir.HasAgent():
		c.Unanswered = "its probe fails"
	}
	return c, d
}

// ConditionOf is [Attachment.Condition] from the state folder. It takes no lock.
func ConditionOf(dir state.Dir, key state.Key) (Condition, error) {
	r, err := dir.Load(key)
	if err != nil || r == nil || r.Tunnel() == nil {
		return Condition{}, cmp.Or(err, errors.New("the attachment has no tunnel"))
	}
	return ConditionOfRecord(dir, r)
}

// ConditionOfRecord is [ConditionOf] for a caller that has just read a record with a tunnel.
func ConditionOfRecord(dir state.Dir, r *state.Record) (Condition, error) {
	a := inspecting(dir, r)
	defer a.Close()
	if err := a.Enter(r.NetNS.Open()); err != nil {
		return Condition{}, err
	}
	c, _ := a.Condition()
	return c, nil
}

func (a *Attachment) isSilent(t *spec.Tunnel, d *wgtypes.Device) bool {
	endpoints := make([]netip.AddrPort, len(d.Peers))
	for i, peer := range d.Peers {
		endpoints[i] = wireguard.EndpointOf(peer)
	}
	called := t.Called()
	traffic, err := a.killSwitch.Traffic(called)
	if err != nil {
		return slices.ContainsFunc(d.Peers, a.looksSilent)
	}
	var heard time.Time
	for i, peer := range d.Peers {
		// A peer that has roamed, or that calls first, has no notes.
		var notes firewall.Traffic
		if j := slices.Index(called, endpoints[i]); j >= 0 {
			notes = traffic[j]
		}
		if isSilent(notes, peer.LastHandshakeTime, time.Now()) {
			return true
		}
		heard = slices.MaxFunc([]time.Time{heard, notes.Heard, peer.LastHandshakeTime}, time.Time.Compare)
	}
	return !a.Record.Silent.IsZero() && heard.Add(slack).Before(a.Record.Silent)
}

// isSilent is false for a tunnel that is idle, and for one whose peer only acknowledges a one-way flow.
func isSilent(notes firewall.Traffic, lastHandshake, now time.Time) bool {
	// An answer that arrives while the kill switch is being replaced leaves no note.
	unanswered := !notes.Calling.IsZero() && lastHandshake.Add(slack).Before(notes.Calling)
	return unanswered && now.Sub(notes.Calling) >= callingLimit && now.Sub(notes.SilentSince()) >= silenceLimit
}

// looksSilent is for a kill switch without notes. An idle tunnel has old handshakes too, so only
// one that is known to be trying counts.
func (a *Attachment) looksSilent(peer wgtypes.Peer) bool {
	if peer.LastHandshakeTime.IsZero() {
		return peer.TransmitBytes > 0 && time.Since(a.Record.Added) > silenceLimit
	}
	keepalive := peer.PersistentKeepaliveInterval
	return keepalive > 0 && time.Since(peer.LastHandshakeTime) > sessionLife+keepalive
}

// NoteSilence keeps the tunnel unanswered until it is heard again, at whichever server.
func (a *Attachment) NoteSilence() error {
	a.Record.Silent = time.Now()
	return a.Entry.Save(a.Record)
}

// NoteAnswer forgets a silence that has ended, and the addresses that were tried in it.
func (a *Attachment) NoteAnswer() error {
	r := a.Record
	if r.Silent.IsZero() || r.Applied == nil {
		return nil
	}
	r.Silent, r.Applied.Choices.Tried = time.Time{}, nil
	return a.Entry.Save(r)
}

// Call ends the tunnel's sessions and has it shake hands, which a live server answers at once.
func (a *Attachment) Call() error { return a.link(a.withDeviceKeys(a.running())).ForceHandshake() }

// ChangePort gives the tunnel another source port, since a NAT may have lost its flow.
func (a *Attachment) ChangePort() error {
	changed, err := a.link(a.running()).ChangePort()
	if changed {
		a.Changed = append(a.Changed, "source port")
	}
	return err
}
