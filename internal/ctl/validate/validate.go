// Package validate checks an operator's files and a job's arguments before they meet a node,
// with the plugin's own parsers and words.
package validate

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/fault"
	gateway "github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/kube/install"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/store/file"
	"github.com/keybridge-cni/keybridge/internal/runner/oci"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// Severity says whether a finding fails the check.
type Severity string

// The severities.
const (
	Error   Severity = "error"
	Warning Severity = "warning"
	// Remark is no problem.
	Remark Severity = "note"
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
	jobs     []job
	tickets  map[string]*wgconf.Ticket
}

// Run checks conflists, WireGuard files and folders of those, and holds tickets, Nomad jobs and args, if not nil, against the conflists.
func Run(paths []string, args *string) []Finding {
	c := &checker{findings: []Finding{}, tickets: map[string]*wgconf.Ticket{}}
	var folders []string
	for _, path := range paths {
		info, err := os.Stat(path)
		if err == nil && info.IsDir() {
			folders = append(folders, path)
		} else {
			c.file(path)
		}
	}
	for _, path := range folders {
		c.folder(path, args)
	}
	for _, j := range c.jobs {
		c.job(j)
	}
	for _, path := range paths {
		for _, n := range c.networks {
			if ticket := c.tickets[path]; ticket != nil {
				c.report(Error, path, "network "+n.Name+": ", n.Config.Gateways.Check(ticket))
			}
		}
	}
	if args != nil {
		c.args(*args)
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

func (c *checker) warnEach(source, place string, warnings []string) {
	for _, warning := range warnings {
		c.warn(source, "%s%s", place, warning)
	}
}

func (c *checker) file(path string) {
	data, err := readInput(path)
	// CNI and WireGuard both name files .conf, but only JSON can start with a brace.
	isJSON := bytes.HasPrefix(bytes.TrimLeft(data, " \t\r\n\x00\xef\xbb\xbf\xff\xfe"), []byte("{"))
	ext := filepath.Ext(path)
	gluetunErr := oci.CheckGluetunVariables(string(data))
	switch {
	case err != nil || gluetunErr != nil:
		c.report(Error, path, "", cmp.Or(err, gluetunErr))
	case strings.Contains(filepath.Base(path), filepath.Base(oci.PolicyFile)):
		c.report(Error, path, "", oci.CheckPolicy(data))
	case gateway.DocumentOf(path, data).IsValues:
		c.gateway(path, data)
	case isJSON || ext == ".conflist" || ext == ".json":
		c.json(path, data)
	case ext == ".hcl" || ext == ".nomad" || regexp.MustCompile(`(?m)^\s*job\s+"[^"]*"\s*\{`).Match(data):
		c.report(Error, path, "",
			errors.New("this is a job in HCL, which only Nomad reads: run nomad job run -output FILE | keybridgectl validate - CONFLIST"))
	case wgconf.IsTicket(data):
		c.tickets[path], err = wgconf.ParseTicket(data)
		c.report(Error, path, "", err)
		c.mode(path)
	default:
		c.wireGuard(path, data)
		c.mode(path)
	}
}

func readInput(path string) ([]byte, error) {
	if path == "-" {
		path = "/dev/stdin"
	}
	return conflist.ReadFile(path)
}

func (c *checker) json(path string, data []byte) {
	// A job may come through PowerShell's redirection. A conflist must be as a runtime reads it.
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	parsed, err := parseJob(text)
	if err != nil {
		c.report(Error, path, "", err)
		return
	}
	if parsed != nil {
		c.jobs = append(c.jobs, job{parsed, path})
		return
	}
	top := strictjson.Parse(text, "")
	isNetwork := slices.ContainsFunc([]string{"plugins", "type", "name", "cniVersion"}, top.Has)
	switch {
	case top.Has("runtime") || top.Has("environment"):
		c.report(Error, path, "", oci.CheckPolicy(data))
	case isNetwork || top.Err() != nil:
		c.network(path, data)
	case top.Has("profiles") || top.Has("endpoint") || top.Has("subnets"):
		c.gateway(path, text)
	default:
		_, err := install.PinnedFrom(data, install.Facts{})
		c.report(Error, path, "as the policy of a Kubernetes node: ", err)
	}
}

func (c *checker) gateway(path string, text []byte) {
	parsed, err := gateway.DocumentOf(path, text).Parse()
	c.report(Error, path, "", err)
	if err == nil {
		c.warnEach(path, "", parsed.Warnings(time.Now()))
	}
}

func (c *checker) network(path string, data []byte) {
	network, err := conflist.Parse(data, filepath.Dir(path), nil)
	c.report(Error, path, "", err)
	if network != nil {
		c.networks = append(c.networks, network)
		c.delegate(path, network)
	}
}

func (c *checker) wireGuard(path string, data []byte) {
	parsed, err := wgconf.Parse(data)
	c.report(Error, path, "", err)
	if err != nil {
		return
	}
	warnings, err := resolve.Review(parsed)
	c.report(Error, path, "", err)
	c.warnEach(path, "", warnings)
}

// mode refuses a secret's file that others can write, as the file store does. A pipe is in no store.
func (c *checker) mode(path string) {
	info, err := os.Stat(path)
	if err == nil && info.Mode().IsRegular() {
		c.report(Error, path, "", file.CheckMode(path, info.Mode()))
	}
}

func (c *checker) args(text string) {
	const source = "--args"
	args, err := resolve.ParseArgs(text)
	c.report(Error, source, "", err)
	if err != nil {
		args = soundPairs(text) // These can still be held against allow.
	}
	for _, network := range c.networks {
		r := request{source: source, args: args, partial: err != nil}
		if !network.Config.Orchestrated() {
			r.id = &identity.Identity{Namespace: "default", Workload: "container-id", Node: "node"}
		}
		c.mergeSettings(network, r)
	}
}

// A request is what a workload would ask of a network, with the place where that is written.
type request struct {
	source, place string
	args          cniargs.Args
	// partial says that some arguments are missing, the secret's perhaps.
	partial bool
	// id is nil where it is not known.
	id *identity.Identity
}

// mergeSettings holds a request against a network, and returns its workload if that accepts it.
func (c *checker) mergeSettings(n *conflist.Network, r request) *resolve.Workload {
	place := fmt.Sprintf("%snetwork %s: ", r.place, n.Name)
	policy := n.Config.Policy
	policy.MayLackSecret = r.partial
	p, err := resolve.MergeSettings(&policy, r.args, nil)
	switch {
	case err != nil || p.Values.Secret == "" || policy.Store == nil:
	case r.id != nil:
		err = p.Locate(*r.id)
	case placeholder.In(p.Values.Secret):
		c.warn(r.source, "%sthe secret's name depends on the workload, and is checked against allow when that starts", place)
	}
	c.report(Error, r.source, place, err)
	if err != nil {
		return nil
	}
	c.warnEach(r.source, place, p.Warnings)
	return p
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
