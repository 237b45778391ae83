package resolve

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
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
	archive, err := sortFields(item, l.Field, values.Servers)
	if err != nil {
		return nil, nil, err
	}
	p := &spec.Proposal{
		Spec: &spec.Spec{
			Link: link, Inbound: values.Inbound, Probe: values.Probe, Failover: values.Failover, Status: uint16(values.Status),
			Forward: values.Forward,
			Order:   values.Order,
		},
		Waived: spec.Protection{Protected: values.Bypass, ProtectsDNS: values.DNS == settings.DNSKeep},
		Zones:  values.Zones, Unfinished: map[string]string{}, Unusable: map[string]error{}, IsFromFiles: l.StoreType == "file",
	}
	files, err := l.readFiles(archive, item, values)
	if err != nil {
		return nil, archive.warnings, err
	}
	if len(files) == 1 && files[0].err != nil {
		return nil, archive.warnings, files[0].err
	}
	if err := addServers(p, files); err != nil {
		return nil, archive.warnings, err
	}
	p.Spec.Protection = cidr.ProtectionOf(p.Spec.Servers, p.Unselected)
	if count := len(p.Spec.Protected); count > maxProtected {
		return nil, archive.warnings, fault.New(fault.Unusable,
			"the AllowedIPs of its files protect %d separate ranges, and the limit is %d: list wider ranges, or remove files",
			count, maxProtected)
	}
	p.Server = p.Spec.Servers[0].Name
	numberPresharedKeys(p.Spec.Servers)

	warnings := append(warningsOf(files), archive.warnings...)
	if p.Spec.ProtectsDNS {
		p.Spec.Zones = values.Zones
	} else if len(values.Zones) > 0 && values.DNS != settings.DNSKeep && !p.Spec.HasTicket() {
		warnings = append(warnings,
			"zones has no effect, since the secret names no DNS server: the workload keeps its resolver for every name")
	}
	return p, warnings, nil
}

// A serverFile is one field of a secret, as it has been read.
type serverFile struct {
	layout
	isSelected bool
	// config is nil for a ticket, and for a file that cannot be parsed.
	config *wgconf.Config
	// isUnfinished is set if the file lacks its final line break. lastKey is then the key on its last line.
	lastKey      string
	isUnfinished bool
	err          error
}

// readFiles parses all files before it lays any out, so that it refuses too large a secret before the slower part.
func (l *Lookup) readFiles(a archive, item store.Item, values settings.Values) ([]serverFile, error) {
	files := make([]serverFile, len(a.names))
	var allowedIPs atomic.Int64
	inParallel(len(files), func(first, end int) {
		var parser wgconf.Parser
		for i := first; i < end && allowedIPs.Load() <= maxAllowedIPs; i++ {
			name := a.names[i]
			field, _ := item.Secret.Field(name)
			files[i] = l.parseFile(&parser, name, []byte(field.Reveal()))
			files[i].Name = name
			files[i].isSelected = a.selected[name]
			for _, peer := range cmp.Or(files[i].config, new(wgconf.Config)).Peers {
				allowedIPs.Add(int64(len(peer.AllowedIPs)))
			}
		}
	})
	if allowedIPs.Load() > maxAllowedIPs {
		return nil, fault.New(fault.Unusable,
			"its files have more than %d AllowedIPs together, which is the limit: list wider ranges, or remove files", maxAllowedIPs)
	}
	inParallel(len(files), func(first, end int) {
		for i := first; i < end; i++ {
			files[i].layOut(a.valuesFor(files[i].Name, values))
		}
	})
	return files, nil
}

// inParallel shares the indexes below count among all cores, since the public keys of a large archive take most of an ADD's time.
func inParallel(count int, work func(first, end int)) {
	const perTask = 64
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for first := 0; first < count; first += perTask {
		group.Go(func() error {
			work(first, min(first+perTask, count))
			return nil
		})
	}
	_ = group.Wait()
}

func (l *Lookup) parseFile(parser *wgconf.Parser, name string, text []byte) (f serverFile) {
	if wgconf.IsTicket(text) {
		f.Server, f.err = l.Gateways.server(name, text)
		return f
	}
	config, err := parser.Parse(text)
	if err != nil {
		return serverFile{err: fault.Each(fault.Unusable, "", err)}
	}
	f.config = config
	f.lastKey, f.isUnfinished = wgconf.Unfinished(text)
	return f
}

func (f *serverFile) layOut(values settings.Values) {
	if f.config == nil {
		return
	}
	l, err := layOut(f.Name, f.config, values)
	if err != nil {
		f.err = err
		return
	}
	f.layout = *l
}

// addServers passes over the files that are unusable.
func addServers(p *spec.Proposal, files []serverFile) error {
	var problems []error
	for _, f := range files {
		if f.isUnfinished && f.err == nil {
			p.Unfinished[f.Name] = f.lastKey
		}
		switch {
		case f.err != nil:
			p.Unusable[f.Name] = fault.New(fault.CodeOf(f.err), "%q: %w", f.Name, fault.List(f.err)[0])
		case f.isSelected:
			p.Spec.Servers = append(p.Spec.Servers, f.Server)
		default:
			p.Unselected = append(p.Unselected, f.Server)
		}
		if f.err != nil && f.isSelected {
			problems = append(problems, p.Unusable[f.Name])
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
			warnings = append(warnings, fmt.Sprintf("%q: passed over: %s", f.Name, fault.List(f.err)[0]))
		}
		for _, warning := range f.warnings {
			if f.isSelected && !seen[warning] {
				seen[warning] = true
				warnings = append(warnings, fmt.Sprintf("%q: %s", f.Name, warning))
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
