package reconcile

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"
	"golang.org/x/sync/errgroup"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// A frozen worker is waited for, but not for long, and beside the others: a scrape has ten seconds.
const (
	parallelInspections = 32
	inspectTimeout      = 2 * time.Second
)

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
}

// TunnelReport sums a tunnel's peers up. The endpoint is that of the latest handshake.
type TunnelReport struct {
	Engine        spec.Engine    `json:"engine"`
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
	Server  string `json:"server"`
	Servers int    `json:"servers"`
	Moves   int    `json:"moves"`
	MTU     int    `json:"mtu"`
	// Ticket is the id of the server's, if it is one.
	Ticket string `json:"ticket,omitempty"`
	// ForwardedPort is nil unless one is wanted, and zero while there is none.
	ForwardedPort *uint16 `json:"forwardedPort,omitempty"`
}

// Inspect reports on every attachment. It takes no lock and changes nothing.
func Inspect(dir state.Dir) ([]*Report, error) {
	keys, err := dir.All()
	reports := make([]*Report, len(keys))
	var group errgroup.Group
	group.SetLimit(parallelInspections)
	for i, key := range keys {
		group.Go(func() error { reports[i] = inspect(dir, key); return nil })
	}
	_ = group.Wait()
	reports = slices.DeleteFunc(reports, func(r *Report) bool { return r == nil })
	users := map[string][]*Report{}
	for _, report := range reports {
		if report.Tunnel != nil && report.Phase == state.Ready && !report.Has(FlagGone) {
			users[report.Tunnel.PublicKey] = append(users[report.Tunnel.PublicKey], report)
		}
	}
	for _, sharing := range users {
		for _, report := range sharing {
			report.flag(len(sharing) > 1, FlagKeyReused)
		}
	}
	return reports, err
}

// Has reports whether the attachment has that flag.
func (r *Report) Has(flag Flag) bool { return slices.Contains(r.Flags, flag) }

func (r *Report) flag(raised bool, flag Flag) {
	if raised {
		r.Flags = append(r.Flags, flag)
	}
}

// flagFor raises a flag if there is a reason for it.
func (r *Report) flagFor(reason string, flag Flag) {
	if r.flag(reason != "", flag); reason != "" {
		if r.Reasons == nil {
			r.Reasons = map[Flag]string{}
		}
		r.Reasons[flag] = reason
	}
}

func inspecting(dir state.Dir, r *state.Record) *Attachment {
	return &Attachment{Node: Node{Dir: dir, Log: slog.New(slog.DiscardHandler), WorkerTimeout: inspectTimeout}, Record: r}
}

func inspect(dir state.Dir, key state.Key) *Report {
	report := &Report{Key: key, Addresses: []netip.Prefix{}, Flags: []Flag{}}
	record, err := dir.Load(key)
	if err != nil {
		report.Flags, report.Error = []Flag{FlagDamaged}, fault.Message(err)
		return report
	} else if record == nil {
		return nil
	}
	report.Phase, report.Name = record.Phase, record.Name
	if s := record.Secret; s != nil {
		report.Namespace, report.Workload = s.Namespace, cmp.Or(s.Pod, s.Workload)
	}
	if t := record.Tunnel(); t != nil {
		report.Tunnel = &TunnelReport{
			Engine: t.Choices.Engine, Secret: record.Secret.Name, Version: record.Secret.Version,
			PublicKey: t.Server().PublicKey, Addresses: t.Server().Addresses, Rotations: record.Rotations,
			Server: t.Choices.Server, Servers: len(t.Spec.Servers), Moves: record.Moves, MTU: t.Choices.MTU, Ticket: t.Server().Ticket.ID,
		}
	}
	if record.Phase != state.Ready {
		return report
	}

	a := inspecting(dir, record)
	defer a.Close()
	if err := a.Enter(record.NetNS.Open()); errors.Is(err, netns.ErrGone) {
		report.flag(true, FlagGone)
		return report
	} else if err != nil {
		report.Flags, report.Error = []Flag{FlagHidden}, fault.Message(err)
		return report
	}
	report.Addresses = append(report.Addresses, a.UnderlayAddresses()...)
	report.flag(a.LacksMasquerade(), FlagNoMasquerade)
	if record.Tunnel() != nil {
		a.inspectTunnel(report)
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
		if prefix, ok := netipx.FromStdIPNet(address.IPNet); ok && !prefix.Addr().IsLinkLocalUnicast() {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}

func (a *Attachment) inspectTunnel(report *Report) {
	t := report.Tunnel
	t.Stopped, _ = a.killSwitch.Stopped() // Verify reports a counter that is missing with its table.
	report.flag(a.checkKillSwitch() != nil, FlagNoKillSwitch)
	c, d := a.Condition()
	report.flag(c.Cut, FlagCut)
	report.flag(c.Dead, FlagDead)
	report.flagFor(c.Unanswered, FlagUnanswered)
	report.flagFor(a.Record.Findings.NotEnrolled, FlagNotEnrolled)
	tunnel := a.Record.Tunnel()
	if choices := tunnel.Choices; choices.PathMTU != 0 && choices.PathMTU < choices.MTU {
		report.flagFor(fmt.Sprintf("its MTU is %d, and the path carries %d", choices.MTU, choices.PathMTU), FlagMTUTooLarge)
	}
	if tunnel.Spec.Forward.Wanted {
		port, why := ForwardedPort(a.Record)
		t.ForwardedPort = &port
		report.flagFor(why, FlagNoPort)
	}
	report.flag(len(tunnel.Spec.Zones) > 0 && !a.forwarder().Runs(tunnel.Spec.Zones), FlagNoForwarder)
	if tunnel.Spec.NeedsAgent() && !a.Dir.HasAgent() {
		report.flag(true, FlagNoAgent)
	} else {
		report.flagFor(a.Record.Findings.NoStatus, FlagNoStatus)
	}
	for _, peer := range cmp.Or(d, new(wgtypes.Device)).Peers {
		t.ReceivedBytes, t.SentBytes = t.ReceivedBytes+peer.ReceiveBytes, t.SentBytes+peer.TransmitBytes
		if !t.Endpoint.IsValid() || peer.LastHandshakeTime.After(t.LastHandshake) {
			t.Endpoint, t.LastHandshake = wireguard.EndpointOf(peer), peer.LastHandshakeTime
		}
	}
}
