package resolve

import (
	"context"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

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
