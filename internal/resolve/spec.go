package resolve

import (
	"errors"
	"fmt"
	"runtime"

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
	files := l.readFiles(archive, item, values)
	if len(files) == 1 && files[0].err != nil {
		return nil, archive.warnings, files[0].err
	}
	if err := addServers(p, files); err != nil {
		return nil, archive.warnings, err
	}
	p.Spec.Protection = cidr.ProtectionOf(p.Spec.Servers, p.Unselected)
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
	// lastKey is that on a last line which isUnfinished.
	lastKey      string
	isUnfinished bool
	err          error
}

// readFiles uses every core, since the public keys of a large archive take most of an ADD's time.
func (l *Lookup) readFiles(a archive, item store.Item, values settings.Values) []serverFile {
	const filesPerTask = 64
	files := make([]serverFile, len(a.names))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for first := 0; first < len(files); first += filesPerTask {
		group.Go(func() error {
			var parser wgconf.Parser
			for i := first; i < min(first+filesPerTask, len(files)); i++ {
				name := a.names[i]
				field, _ := item.Secret.Field(name)
				files[i] = l.readFile(&parser, name, []byte(field.Reveal()), a.valuesFor(name, values))
				files[i].Name = name
				files[i].isSelected = a.selected[name]
			}
			return nil
		})
	}
	_ = group.Wait()
	return files
}

func (l *Lookup) readFile(parser *wgconf.Parser, name string, text []byte, values settings.Values) (f serverFile) {
	if wgconf.IsTicket(text) {
		f.Server, f.err = l.Gateways.server(name, text)
		return f
	}
	file, err := parser.Parse(text)
	if err != nil {
		return serverFile{err: fault.Each(fault.Unusable, "", err)}
	}
	laid, err := layOut(name, file, values)
	if err != nil {
		return serverFile{err: err}
	}
	f.layout = *laid
	f.lastKey, f.isUnfinished = wgconf.Unfinished(text)
	return f
}

// addServers passes over the files that are unusable.
func addServers(p *spec.Proposal, files []serverFile) error {
	var problems []error
	for _, f := range files {
		if f.isUnfinished {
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
