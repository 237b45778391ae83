package resolve

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// maxWarnings keeps a folder of 200 files from filling the log.
const maxWarnings = 10

// Propose makes the spec of a secret under a workload's settings, for the link with that name. It looks no
// endpoint up, and enrols no ticket.
func (l *Lookup) Propose(link string, s secret.Secret, values settings.Values) (p *spec.Proposal, warnings []string, err error) {
	names, err := wireGuardFields(s, l.Field)
	if err != nil {
		return nil, nil, err
	}
	p = &spec.Proposal{
		Spec: &spec.Spec{
			Link: link, Inbound: values.Inbound, Probe: values.Probe, Failover: values.Failover, Status: uint16(values.Status), Forward: values.Forward,
		},
		Waived: spec.Protection{Protected: values.Bypass, ProtectsDNS: values.DNS == settings.DNSKeep},
		Zones:  values.Zones, Unfinished: map[string]string{}, Unusable: map[string]error{},
	}
	if len(names) == 1 {
		if warnings, err = l.addServer(p, names[0], s, values); err != nil {
			return nil, nil, err
		}
	} else if warnings, err = l.addServers(p, names, s, values); err != nil {
		return nil, nil, err
	}
	p.Spec.Protection, p.Server = cidr.ProtectionOf(p.Spec.Servers), p.Spec.Servers[0].Name
	hasTicket := slices.ContainsFunc(p.Spec.Servers, func(s spec.Server) bool { return s.CanEnrol() })
	numberPresharedKeys(p.Spec.Servers)
	if p.Spec.ProtectsDNS {
		p.Spec.Zones = values.Zones
	} else if len(values.Zones) > 0 && values.DNS != settings.DNSKeep && !hasTicket {
		warnings = append(warnings, "zones has no effect, since the secret names no DNS server: the workload keeps its resolver for every name")
	}
	return p, warnings, nil
}

func (l *Lookup) addServer(p *spec.Proposal, name string, s secret.Secret, values settings.Values) (warnings []string, err error) {
	field, _ := s.Field(name)
	text := []byte(field.Reveal())
	if wgconf.IsTicket(text) {
		server, err := l.Gateways.server(name, text)
		if err == nil {
			p.Spec.Servers = append(p.Spec.Servers, server)
		}
		return nil, err
	}
	file, err := wgconf.Parse(text)
	if err != nil {
		return nil, fault.Each(fault.Unusable, "", err)
	}
	laid, err := layOut(name, file, values)
	if err != nil {
		return nil, err
	}
	p.Spec.Servers = append(p.Spec.Servers, laid.Server)
	if key, unfinished := wgconf.Unfinished(text); unfinished {
		p.Unfinished[name] = key
	}
	return laid.warnings, nil
}

// addServers passes over the files that are unusable, and gives each warning once.
func (l *Lookup) addServers(p *spec.Proposal, names []string, s secret.Secret, values settings.Values) (warnings []string, err error) {
	var problems []error
	seen := map[string]bool{}
	for _, name := range names {
		some, err := l.addServer(p, name, s, values)
		if err != nil {
			p.Unusable[name] = fault.New(fault.CodeOf(err), "%q: %w", name, fault.List(err)[0])
			problems, some = append(problems, p.Unusable[name]), []string{"passed over: " + fault.List(err)[0].Error()}
		}
		for _, warning := range some {
			if !seen[warning] && len(warnings) < maxWarnings {
				seen[warning], warnings = err == nil, append(warnings, fmt.Sprintf("%q: %s", name, warning))
			}
		}
	}
	if len(p.Spec.Servers) == 0 {
		return nil, errors.Join(problems...)
	}
	return warnings, nil
}

func numberPresharedKeys(servers []spec.Server) {
	ids := map[string]int{"": 0}
	for _, server := range servers {
		for i, peer := range server.Peers {
			key := peer.PresharedKey.Reveal()
			if _, known := ids[key]; !known {
				ids[key] = len(ids)
			}
			server.Peers[i].PresharedID = ids[key]
		}
	}
}

// wireGuardFields returns the field with that name, or else every *.conf, in the order of their names.
func wireGuardFields(s secret.Secret, field string) ([]string, error) {
	if _, ok := s.Field(field); ok {
		return []string{field}, nil
	}
	files := slices.DeleteFunc(s.Names(), func(name string) bool { return !strings.HasSuffix(name, ".conf") })
	if len(files) == 0 {
		return nil, missingField(s, field, "store.field")
	}
	// A name goes into records and logs, so it must not be a file that was pasted in its place.
	if slices.ContainsFunc(files, func(name string) bool { return len(name) > 255 || strings.ContainsAny(name, "=\n") }) {
		return nil, fault.New(fault.Unusable, "the name of a .conf field has over 255 characters, a line break or '=': rename it")
	}
	return files, nil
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
