// Package validate checks an operator's files and a job's arguments before they meet a node,
// with the plugin's own parsers and words.
package validate

import (
	"bytes"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/conflist"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/identity"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/plan"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// Severity tells a finding that fails a check from one that does not.
type Severity string

// The severities.
const (
	Error   Severity = "error"
	Warning Severity = "warning"
)

// Finding is one problem, with its place.
type Finding struct {
	Severity Severity `json:"severity"`
	// Source is a file's name, or --args.
	Source  string `json:"source"`
	Message string `json:"message"`
}

type checker struct {
	findings []Finding
	networks []*conflist.Network
}

// Run checks conflists and WireGuard files, and args, if not nil, against every conflist.
func Run(paths []string, args *string) []Finding {
	c := &checker{findings: []Finding{}}
	for _, path := range paths {
		c.file(path)
	}
	if args != nil {
		c.args("--args", "", *args, c.networks, nil)
	}
	return c.findings
}

func (c *checker) report(severity Severity, source, place string, err error) {
	for _, one := range fault.List(err) {
		c.findings = append(c.findings, Finding{severity, source, fault.Printable(place + one.Error())})
	}
}

func (c *checker) warn(source, format string, args ...any) {
	c.report(Warning, source, "", fmt.Errorf(format, args...))
}

func (c *checker) file(path string) {
	data, err := conflist.ReadFile(path)
	// CNI and WireGuard both name files .conf, but only JSON can start with a brace.
	isJSON := bytes.HasPrefix(bytes.TrimLeft(data, " \t\r\n\x00\xef\xbb\xbf\xff\xfe"), []byte("{"))
	switch ext := filepath.Ext(path); {
	case err != nil:
		c.report(Error, path, "", err)
	case isJSON || ext == ".conflist" || ext == ".json":
		c.conflist(path, data)
	default:
		c.wireGuard(path, data)
	}
}

func (c *checker) conflist(path string, data []byte) {
	network, err := conflist.Parse(data, nil)
	if c.report(Error, path, "", err); network != nil {
		c.networks = append(c.networks, network)
	}
}

func (c *checker) wireGuard(path string, data []byte) {
	file, err := wgconf.Parse(data)
	if c.report(Error, path, "", err); err != nil {
		return
	}
	for _, warning := range file.Warnings {
		c.report(Warning, path, "", warning)
	}
}

// args checks CNI_ARGS alone, then under each network. id is the job's identity, if that is known.
func (c *checker) args(source, place, text string, networks []*conflist.Network, id *identity.Identity) {
	args, err := plan.ParseArgs(text)
	c.report(Error, source, place, err)
	if err != nil {
		// The pairs that are sound can still be held against allow.
		args = soundPairs(text)
	}
	for _, network := range networks {
		where := fmt.Sprintf("%snetwork %s: ", place, network.Name)
		cfg := *network.Config
		cfg.RequireSecret = cfg.RequireSecret && err == nil // The secret may be in a pair that was bad.
		p, settleErr := plan.Settle(&cfg, args, nil)
		if c.report(Error, source, where, settleErr); settleErr != nil {
			continue
		}
		who := id
		if who == nil && !cfg.Orchestrated() {
			who = &identity.Identity{Namespace: "default", Workload: "container-id"}
		}
		switch {
		case p.Values.Secret == "" || cfg.Store == nil:
		case who != nil:
			c.report(Error, source, where, p.Name(*who))
		case placeholder.In(p.Values.Secret):
			c.warn(source, "%sthe secret's name depends on the workload, and is checked against allow when that starts", where)
		}
		for _, warning := range p.Warnings {
			if err == nil {
				c.warn(source, "%s%s", where, warning)
			}
		}
	}
}

func soundPairs(text string) (sound cniargs.Args) {
	if len(text) > cniargs.MaxSize {
		return nil
	}
	for pair := range strings.SplitSeq(text, ";") {
		one, _ := cniargs.Parse(pair)
		sound = append(sound, one...)
	}
	return sound
}
