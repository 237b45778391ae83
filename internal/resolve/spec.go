package resolve

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// maxWarnings keeps a folder of 200 files from filling the log.
const maxWarnings = 10

// These limit the time and the memory that one secret can take. maxAllowedIPs counts the entries of all its files, which
// are read. maxProtected counts what is left of those once they are merged, which goes into the kill switch and the routes.
const maxAllowedIPs, maxProtected = 250_000, 65_536

// Propose makes the spec of a secret under a workload's settings, for the link with that name. It looks no
// endpoint up, and enrols no ticket.
func (l *Lookup) Propose(link string, item store.Item, values settings.Values) (*spec.Proposal, []string, error) {
	files, warnings, err := findFiles(item, l.Field, values.Servers)
	if err != nil {
		return nil, nil, err
	}
	p := &spec.Proposal{
		Spec: &spec.Spec{
			Link: link, Inbound: values.Inbound, Probe: values.Probe, Failover: values.Failover, Status: uint16(values.Status),
			Forward: values.Forward,
			Order:   values.Order,
		},
		Waived: waivedBy(values),
		Zones:  values.Zones, Unfinished: map[string]string{}, Unusable: map[string]error{}, IsFromFiles: l.StoreType == "file",
	}
	if err := l.readFiles(files, item, values); err != nil {
		return nil, warnings, err
	}
	if err := addServers(p, files); err != nil {
		return nil, warnings, err
	}
	p.Spec.Protection = cidr.ProtectionOf(p.Spec.Servers, p.Unselected)
	if count := len(p.Spec.Protected); count > maxProtected {
		return nil, warnings, fault.New(fault.Unusable,
			"the AllowedIPs of its files protect %d separate ranges, and the limit is %d: list wider ranges, or remove files",
			count, maxProtected)
	}
	p.Server = slices.MinFunc(p.Spec.Servers, spec.ByPreference).Name
	numberPresharedKeys(p.Spec.Servers)

	warnings = append(warningsOf(files), warnings...)
	if p.Spec.ProtectsDNS {
		p.Spec.Zones = values.Zones
	} else if len(values.Zones) > 0 && values.DNS != settings.DNSKeep && !p.Spec.HasTicket() {
		warnings = append(warnings,
			"zones has no effect, since the secret names no DNS server: the workload keeps its resolver for every name")
	}
	return p, warnings, nil
}

func waivedBy(values settings.Values) spec.Protection {
	return spec.Protection{Protected: values.Bypass, ProtectsDNS: values.DNS == settings.DNSKeep}
}

// A serverFile is one field of a secret. [findFiles] sets its first three fields, and reading it sets the rest.
type serverFile struct {
	name       string
	isSelected bool
	preference int
	layout
	// config is nil for a ticket, and for a file that cannot be parsed.
	config *wgconf.Config
	// isUnfinished is set if the file lacks its final line break. lastKey is then the key on its last line.
	lastKey      string
	isUnfinished bool
	err          error
}

// readFiles parses all files before it lays any out, so that it refuses too large a secret before the slower part.
func (l *Lookup) readFiles(files []serverFile, item store.Item, values settings.Values) error {
	var allowedIPs atomic.Int64
	inParallel(files, func(some []serverFile) {
		var parser wgconf.Parser
		for i := 0; i < len(some) && allowedIPs.Load() <= maxAllowedIPs; i++ {
			field, _ := item.Secret.Field(some[i].name)
			some[i].parse([]byte(field.Reveal()), &parser, l.Gateways, item.Profile)
			for _, peer := range cmp.Or(some[i].config, new(wgconf.Config)).Peers {
				allowedIPs.Add(int64(len(peer.AllowedIPs)))
			}
		}
	})
	if allowedIPs.Load() > maxAllowedIPs {
		return fault.New(fault.Unusable,
			"its files have more than %d AllowedIPs together, which is the limit: list wider ranges, or remove files", maxAllowedIPs)
	}
	inParallel(files, func(some []serverFile) {
		for i, f := range some {
			if f.config != nil {
				some[i].layout, some[i].err = layOut(f.name, f.config, f.valuesFor(values))
			}
		}
	})
	return nil
}

// inParallel shares the files among all cores, since the public keys of a large archive take most of an ADD's time.
func inParallel(files []serverFile, work func(some []serverFile)) {
	const perTask = 64
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for some := range slices.Chunk(files, perTask) {
		group.Go(func() error {
			work(some)
			return nil
		})
	}
	_ = group.Wait()
}

// parse takes a profile only for the node's own ticket.
func (f *serverFile) parse(text []byte, parser *wgconf.Parser, gateways Gateways, profile string) {
	if wgconf.IsTicket(text) {
		f.Server, f.err = gateways.server(f.name, text, profile)
		return
	}
	if profile != "" {
		f.err = fault.New(fault.Unusable, "nodeTicket is not a ticket: put there what keybridge-gateway ticket --cluster prints")
		return
	}
	f.config, f.err = parser.Parse(text)
	f.err = fault.Each(fault.Unusable, "", f.err)
	f.lastKey, f.isUnfinished = wgconf.Unfinished(text)
}

// valuesFor gives a server that is not selected only the settings that decide what it protects.
func (f *serverFile) valuesFor(values settings.Values) settings.Values {
	if f.isSelected {
		return values
	}
	protecting := settings.Values{Bypass: values.Bypass}
	if values.DNS == settings.DNSKeep {
		protecting.DNS = values.DNS
	}
	return protecting
}

// addServers skips the files that are unusable. It fails if no selected file is left.
func addServers(p *spec.Proposal, files []serverFile) error {
	if len(files) == 1 && files[0].err != nil {
		return files[0].err
	}
	var problems []error
	for _, f := range files {
		if f.isUnfinished && f.err == nil {
			p.Unfinished[f.name] = f.lastKey
		}
		switch {
		case f.err != nil:
			p.Unusable[f.name] = fault.New(fault.CodeOf(f.err), "%q: %w", f.name, fault.List(f.err)[0])
		case f.isSelected:
			if p.Spec.Order == spec.OrderListed {
				f.Preference = f.preference
			}
			p.Spec.Servers = append(p.Spec.Servers, f.Server)
		default:
			p.Unselected = append(p.Unselected, f.Server)
		}
		if f.err != nil && f.isSelected {
			problems = append(problems, p.Unusable[f.name])
		}
	}
	if len(p.Spec.Servers) == 0 {
		return errors.Join(problems...)
	}
	return nil
}

// warningsOf gives each warning once, but names every file that is passed over.
func warningsOf(files []serverFile) (warnings []string) {
	if len(files) == 1 {
		return files[0].warnings
	}
	seen := map[string]bool{}
	for _, f := range files {
		if f.err != nil {
			warnings = append(warnings, fmt.Sprintf("%q: passed over: %s", f.name, fault.List(f.err)[0]))
		}
		for _, warning := range f.warnings {
			if f.isSelected && !seen[warning] {
				seen[warning] = true
				warnings = append(warnings, fmt.Sprintf("%q: %s", f.name, warning))
			}
		}
	}
	if more := len(warnings) - maxWarnings; more > 0 {
		return append(warnings[:maxWarnings], fmt.Sprintf("and %d more warnings of the secret's files", more))
	}
	return warnings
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
