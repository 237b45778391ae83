package resolve

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

var everywhere = []netip.Prefix{spec.AllIPv4, spec.AllIPv6}

// Propose makes the spec of a secret under a workload's settings, for the link with that name.
func Propose(ctx context.Context, link string, s secret.Secret, field string, values settings.Values) (p *spec.Proposal, warnings []string, err error) {
	name, err := wireGuardField(s, field)
	if err != nil {
		return nil, nil, err
	}
	text, _ := s.Field(name)
	file, err := wgconf.Parse([]byte(text.Reveal()))
	if err != nil {
		return nil, nil, fault.Each(fault.Unusable, "", err)
	}
	l, err := layOut(name, file, values)
	if err != nil {
		return nil, nil, err
	}
	p = &spec.Proposal{
		Spec:   &spec.Spec{Link: link, Servers: []spec.Server{l.Server}, Protection: l.Protection, Inbound: values.Inbound},
		Server: name,
		Waived: spec.Protection{Protected: values.Bypass, ProtectsDNS: values.DNS == settings.DNSKeep},
	}
	p.LastField, p.Unfinished = wgconf.Unfinished([]byte(text.Reveal()))
	p.Hosts, err = LookUpHosts(ctx, &l.Server)
	return p, l.warnings, err
}

func wireGuardField(s secret.Secret, field string) (string, error) {
	if _, ok := s.Field(field); ok {
		return field, nil
	}
	files := slices.DeleteFunc(s.Names(), func(name string) bool { return !strings.HasSuffix(name, ".conf") })
	if len(files) != 1 {
		return "", missingField(s, field, "store.field")
	}
	return files[0], nil
}

func missingField(s secret.Secret, field, key string) error {
	names := s.Names()
	for i, name := range names {
		// A file pasted where a field's name belongs would put its key here.
		if len(name) > 40 {
			names[i] = "(a long name)"
		}
	}
	return fault.New(fault.Missing, "there is no field %q, only %q: add it, or correct %s", field, names, key)
}

// A layout is one file under a workload's settings.
type layout struct {
	spec.Server
	spec.Protection
	warnings []string
}

func (l *layout) warn(format string, args ...any) {
	l.warnings = append(l.warnings, fmt.Sprintf(format, args...))
}

func layOut(name string, file *wgconf.Config, values settings.Values) (*layout, error) {
	l := &layout{Server: spec.Server{
		Name: name, PrivateKey: file.PrivateKey, PublicKey: file.PublicKey, ListenPort: file.ListenPort,
		MTU: cmp.Or(values.MTU, file.MTU), Addresses: file.Addresses, Peers: peersOf(file),
	}}
	for _, warning := range file.Warnings {
		l.warn("%v", warning)
	}

	var allowed, families []netip.Prefix
	for _, peer := range l.Peers {
		allowed = append(allowed, peer.AllowedIPs...)
	}
	for _, address := range l.Addresses {
		families = append(families, spec.FamilyOf(address.Addr()))
	}
	// Without an address of a family, the tunnel has no source for its packets.
	carried := cidr.Subtract(allowed, cidr.Subtract(everywhere, families))
	if err := l.chooseDNS(file, carried, values.DNS); err != nil {
		return nil, err
	}

	own := slices.Clone(l.Addresses)
	for _, server := range file.DNS {
		own = append(own, cidr.Single(server))
	}
	bypass := cidr.Subtract(values.Bypass, own)
	if all := cidr.Set(allowed); all.ContainsPrefix(spec.AllIPv4) || all.ContainsPrefix(spec.AllIPv6) {
		// Whoever sends one family into a tunnel does not want the other to go around it.
		allowed = everywhere
	}
	l.Protected, l.Routed = cidr.Subtract(allowed, bypass), cidr.Subtract(carried, bypass)
	if len(l.Routed) == 0 {
		l.warn("nothing is routed into the tunnel: compare AllowedIPs with Address and with bypass %v", values.Bypass)
	}
	return l, nil
}

func (l *layout) chooseDNS(file *wgconf.Config, carried []netip.Prefix, mode settings.DNSMode) error {
	if mode == settings.DNSKeep {
		return nil
	}
	reached := cidr.Set(carried)
	for _, server := range file.DNS {
		if reached.Contains(server) && !server.IsLoopback() {
			l.DNS, l.Search, l.ProtectsDNS = append(l.DNS, server), file.Search, true
		}
	}
	switch {
	case len(l.DNS) > 0:
	case mode == settings.DNSTunnel:
		return fault.New(fault.Unusable, "dns is tunnel, but the file names no DNS server that the tunnel reaches: add one inside AllowedIPs, or set dns to keep")
	case len(file.DNS) > 0:
		l.warn("DNS: no server is reached through the tunnel, so the workload keeps its resolver: add the server to AllowedIPs")
	}
	return nil
}

// peersOf gives each prefix to the last peer that lists it, as WireGuard does.
func peersOf(file *wgconf.Config) []spec.Peer {
	peers := make([]spec.Peer, len(file.Peers))
	taken := map[netip.Prefix]bool{}
	for i, from := range slices.Backward(file.Peers) {
		peers[i] = spec.Peer{
			PublicKey: from.PublicKey, PresharedKey: from.PresharedKey,
			Host: from.Endpoint.Host, Port: from.Endpoint.Port, Keepalive: from.PersistentKeepalive,
		}
		for _, prefix := range from.AllowedIPs {
			if !taken[prefix] {
				taken[prefix] = true
				peers[i].AllowedIPs = append(peers[i].AllowedIPs, prefix)
			}
		}
	}
	return peers
}
