package reconcile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"
	"golang.org/x/sync/errgroup"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// parallelInspections lets a frozen worker be waited for beside the others.
const parallelInspections = 32

// Report is an attachment as it is now. It holds no secret.
type Report struct {
	state.Key
	Phase     state.Phase `json:"phase,omitempty"`
	Namespace string      `json:"namespace,omitempty"`
	Workload  string      `json:"workload,omitempty"`
	// Name is the runtime's for the pod or container.
	Name      string         `json:"name,omitempty"`
	Addresses []netip.Prefix `json:"addresses"`
	Tunnel    *TunnelReport  `json:"tunnel,omitempty"`
	Flags     []Flag         `json:"flags"`
	// Reasons says more about some of the flags.
	Reasons map[Flag]string `json:"reasons,omitempty"`
	// Error says why a record or a namespace could not be opened.
	Error string `json:"error,omitempty"`

	// cures has those that differ from the flag's usual one.
	cures map[Flag]string
	claim spec.KeyClaim
}

// Advice returns what one of the report's flags means, and its cure.
func (r *Report) Advice(flag Flag) Advice {
	advice := Flags[flag]
	advice.Cure = cmp.Or(r.cures[flag], advice.Cure)
	return advice
}

// TunnelReport sums a tunnel's peers up. The endpoint is that of the latest handshake.
type TunnelReport struct {
	Engine spec.Engine `json:"engine"`
	// Hub names a member's. The key, the addresses, the server and its health are then the hub's.
	Hub           string         `json:"hub,omitempty"`
	Secret        string         `json:"secret"`
	Version       string         `json:"version"`
	PublicKey     string         `json:"publicKey"`
	Addresses     []netip.Prefix `json:"addresses"`
	Endpoint      netip.AddrPort `json:"endpoint,omitzero"`
	LastHandshake time.Time      `json:"lastHandshake,omitzero"`
	ReceivedBytes int64          `json:"receivedBytes"`
	SentBytes     int64          `json:"sentBytes"`
	// Stopped counts the packets that would have left in clear.
	Stopped   uint64 `json:"stoppedPackets"`
	Rotations int    `json:"rotations"`
	// Server is the secret's field that is in use, of so many Servers.
	Server    string `json:"server"`
	Servers   int    `json:"servers"`
	Failovers int    `json:"moves"`
	MTU       int    `json:"mtu"`
	// LastFailover is nil before the first.
	LastFailover *state.Failover `json:"lastMove,omitempty"`
	// RoundTrip is how long the latest handshake took, in seconds, where that is known.
	RoundTrip float64 `json:"roundTripSeconds,omitempty"`
	// Ticket is the id of the server's, if it is one.
	Ticket string `json:"ticket,omitempty"`
	// ForwardedPort is nil unless one is wanted, and zero while there is none.
	ForwardedPort *uint16 `json:"forwardedPort,omitempty"`
}

// A SecretCheck says why a record's secret is not in its store, or returns nil.
type SecretCheck func(lookup json.RawMessage, ref store.Ref) error

// Inspect reports on every attachment. It takes no lock and changes nothing.
func Inspect(dir state.Dir, missing SecretCheck) ([]*Report, error) {
	keys, err := dir.All()
	reports := make([]*Report, len(keys))
	var group errgroup.Group
	group.SetLimit(parallelInspections)
	for i, key := range keys {
		group.Go(func() error {
			reports[i] = inspect(dir, key, missing)
			return nil
		})
	}
	_ = group.Wait()
	reports = slices.DeleteFunc(reports, func(r *Report) bool { return r == nil })
	flagReusedKeys(reports)
	addHubs(reports)
	return reports, err
}

func flagReusedKeys(reports []*Report) {
	users := map[spec.KeyClaim][]*Report{}
	for _, report := range reports {
		if report.Tunnel != nil && report.Tunnel.Hub == "" && report.Phase == state.Ready && !report.Has(FlagGone) {
			users[report.claim] = append(users[report.claim], report)
		}
	}
	for _, sharing := range users {
		for _, report := range sharing {
			report.flag(len(sharing) > 1, FlagKeyReused)
		}
	}
}

// Has reports whether the attachment has that flag.
func (r *Report) Has(flag Flag) bool { return slices.Contains(r.Flags, flag) }

func (r *Report) flag(raised bool, flag Flag) {
	if raised && !r.Has(flag) {
		r.Flags = append(r.Flags, flag)
	}
}

// flagFor raises a flag if there is a reason for it.
func (r *Report) flagFor(reason string, flag Flag) {
	if reason != "" {
		r.flag(true, flag)
		r.Reasons[flag] = reason
	}
}

// inspect returns nil for an attachment without a record.
func inspect(dir state.Dir, key state.Key, missing SecretCheck) *Report {
	record, err := dir.Load(key)
	if err != nil {
		return &Report{Key: key, Addresses: []netip.Prefix{}, Flags: []Flag{FlagDamaged}, Error: fault.Message(err)}
	}
	if record == nil {
		return nil
	}
	report := reportOf(record)
	if record.Phase != state.Ready {
		return report
	}

	a := inspecting(dir, record)
	defer a.Close()
	err = a.EnterNamespaceOf(record)
	switch {
	case errors.Is(err, netns.ErrGone):
		report.flag(true, FlagGone)
	case err != nil:
		report.flag(true, FlagHidden)
		report.Error = fault.Message(err)
	default:
		a.inspectNamespace(report)
	}
	if report.Tunnel != nil && err == nil && !record.Status.Revoked {
		secret := record.Revision().Secret
		report.flagFor(fault.Message(missing(secret.Lookup, secret.Ref)), FlagNoSecret)
	}
	return report
}

// reportOf returns what can be known from a record alone.
func reportOf(r *state.Record) *Report {
	report := &Report{
		Key: r.Key, Phase: r.Phase, Name: r.Name, Addresses: []netip.Prefix{}, Flags: []Flag{},
		Reasons: map[Flag]string{}, cures: map[Flag]string{},
	}
	who, secret := r.Identity(), r.Revision().Secret
	report.Namespace = who.Namespace
	report.Workload = cmp.Or(who.Pod, who.Workload)
	if t := r.Tunnel(); t != nil {
		report.claim = t.Server().KeyClaim()
		report.Tunnel = &TunnelReport{
			Engine: t.Choices.Engine, Secret: secret.Name, Version: secret.Version,
			PublicKey: t.Server().PublicKey, Addresses: t.Server().Addresses, Rotations: r.Status.Rotations,
			Server: t.Choices.Server, Servers: t.Spec.ServerCount(), Failovers: r.Status.Failovers, MTU: t.Choices.MTU,
			Ticket: t.Server().Ticket.ID, Hub: t.Spec.Member.Hub,
		}
		if last := r.Status.LastFailover; !last.At.IsZero() {
			report.Tunnel.LastFailover = &last
		}
	}
	return report
}

// UnderlayAddresses returns those that the workload's interface has now.
func (a *Attachment) UnderlayAddresses() (prefixes []netip.Prefix) {
	link, _ := a.NS.Link(a.Record.IfName)
	if link == nil {
		return nil
	}
	addresses, _ := a.NS.Addresses(link)
	for _, address := range addresses {
		prefix, ok := netipx.FromStdIPNet(address.IPNet)
		if ok && !prefix.Addr().IsLinkLocalUnicast() {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}

func (a *Attachment) inspectNamespace(report *Report) {
	report.Addresses = append(report.Addresses, a.UnderlayAddresses()...)
	report.flag(a.LacksMasquerade(), FlagNoMasquerade)
	if report.Tunnel == nil {
		return
	}
	report.Tunnel.Stopped, _ = a.killSwitch.Stopped() // Verify reports a counter that is missing with its table.
	if a.CheckKillSwitch() != nil {
		report.flag(true, FlagNoKillSwitch)
	} else if !report.IsHub() {
		report.flag(a.killSwitch.HasUnfilteredLink(a.Record.Tunnel().Spec.Link), FlagNoFrameFilter)
	}
	condition := a.inspectLink(report.Tunnel)
	report.flag(condition.Revoked, FlagRevoked)
	report.flag(condition.Dead, FlagDead)
	report.flagFor(condition.Unanswered.String(), FlagUnanswered)
	report.Tunnel.RoundTrip = condition.Snapshot.RoundTrip().Seconds()
	a.inspectStatus(report)
}

// inspectLink leaves a member's hub aside, which is inspected once for all its members.
func (a *Attachment) inspectLink(report *TunnelReport) Condition {
	if report.Hub == "" {
		condition, device := a.Condition()
		if device != nil {
			report.addPeers(device.Peers)
		}
		return condition
	}
	if link, _ := a.NS.Link(a.Record.Tunnel().Spec.Link); link != nil {
		report.ReceivedBytes = int64(link.Attrs().Statistics.RxBytes)
		report.SentBytes = int64(link.Attrs().Statistics.TxBytes)
	}
	return a.ownCondition()
}

// inspectStatus flags what the agent or a sync has found, and what lacks its daemon.
func (a *Attachment) inspectStatus(report *Report) {
	t, status := a.Record.Tunnel(), a.Record.Status
	report.flagFor(status.NotEnrolled, FlagNotEnrolled)
	// A hub sends nothing in clear, and retains only so that its members can.
	if !t.Spec.Retained.IsEmpty() && !report.IsHub() {
		report.flagFor("it has given up "+describe(t.Spec.Retained), FlagNarrowed)
	}
	if c := t.Choices; c.PathMTU != 0 && c.PathMTU < c.MTU {
		report.flagFor(fmt.Sprintf("its MTU is %d, and the path carries %d", c.MTU, c.PathMTU), FlagMTUTooLarge)
	}
	if t.Spec.Forward.Wanted {
		port, why := PublicPort(a.Dir, a.Record, time.Now())
		report.Tunnel.ForwardedPort = &port
		// The agent may have a lease that it cannot write down.
		unwritable := a.Dir.Writable()
		if port == 0 && unwritable != nil {
			why = fault.Message(unwritable)
			report.cures[FlagNoPort] = "the agent publishes one as soon as it can write the state folder"
		}
		report.flagFor(why, FlagNoPort)
	}
	report.flag(a.lacksForwarder(t), FlagNoForwarder)
	if t.Spec.NeedsAgent() && !a.Dir.HasAgent() {
		report.flag(true, FlagNoAgent)
	} else {
		report.flagFor(status.NoStatus, FlagNoStatus)
	}
}

func (t *TunnelReport) addPeers(peers []wgtypes.Peer) {
	for _, peer := range peers {
		t.ReceivedBytes += peer.ReceiveBytes
		t.SentBytes += peer.TransmitBytes
		if !t.Endpoint.IsValid() || peer.LastHandshakeTime.After(t.LastHandshake) {
			t.Endpoint = wireguard.EndpointOf(peer)
			t.LastHandshake = peer.LastHandshakeTime
		}
	}
}
