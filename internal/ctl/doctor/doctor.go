// Package doctor checks whether a node can run its keybridge networks.
package doctor

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/cni/delegate"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

const pluginTimeout = 10 * time.Second

// Result is the outcome of one check. The detail of a failed one gives the cure.
type Result struct {
	// Subject is "node", or a network's file.
	Subject string `json:"subject"`
	Check   string `json:"check"`
	OK      bool   `json:"ok"`
	Detail  string `json:"detail"`
}

type doctor struct {
	results []Result
	subject string
	cniPath []string
	// confined is set in a container that has no rights over the network, as the installer has none.
	confined bool
}

// Run checks the node and the networks in paths, each a file or a folder. Without any, it looks in the usual folders.
func Run(ctx context.Context, paths []string, cniPath string, dir state.Dir) []Result {
	d := &doctor{subject: "node", cniPath: filepath.SplitList(cniPath)}
	d.confined = inPod() && !canEnterNamespaces()
	if d.confined {
		d.check("kernel", notHere, netns.Supported())
	} else {
		d.check("kernel", "namespaces, policy routing and nftables work", tryKillSwitch())
	}
	dirs := []state.Dir{dir}
	found, named := false, len(paths) > 0
	if !named {
		paths = conflist.Folders()
	}
	for _, path := range paths {
		files := []string{path}
		info, err := os.Stat(path)
		isFolder := err == nil && info.IsDir()
		if isFolder {
			files, _ = conflist.Files(path)
		}
		for _, file := range files {
			network, err := conflist.Load(file, nil)
			if isFolder && errors.Is(err, conflist.ErrNoEntry) {
				continue
			}
			d.subject = file
			found = true
			if d.check("configuration", "is valid", err) {
				d.network(ctx, network)
				dirs = append(dirs, state.Dir(network.Config.StateDir))
			}
		}
	}
	d.subject = "node"
	if !found {
		d.engine(spec.EngineAuto)
		if named || inPod() {
			d.check("configuration", "", errors.New("no conflist here has keybridge in it: name the file or its folder"))
		} else {
			d.check("configuration", "no conflist has keybridge in it, and keybridgectl run and keybridge-runc need none; "+
				"for a runtime's, name the file or its folder",
				runner.FindPlugins(config.PluginType, "bridge", "host-local"))
		}
	}
	slices.Sort(dirs)
	for _, dir := range slices.Compact(dirs) {
		d.attachments(dir)
	}
	if !inPod() {
		d.host(ctx, dir)
	}
	return d.results
}

func (d *doctor) check(name, whenOK string, err error) bool {
	for _, one := range fault.List(err) {
		d.results = append(d.results, Result{d.subject, name, false, fault.Printable(one.Error())})
	}
	if err == nil {
		d.results = append(d.results, Result{d.subject, name, true, whenOK})
	}
	return err == nil
}

// tryKillSwitch installs one in a scratch namespace, which uses every kernel feature that ADD does.
func tryKillSwitch() error {
	server := netip.MustParseAddr("192.0.2.1")
	sample := &spec.Tunnel{
		Spec: &spec.Spec{
			Link: "wg0", Servers: []spec.Server{{DNS: []netip.Addr{server, server.Next()}}},
			Protection: spec.Protection{Protected: []netip.Prefix{cidr.Single(server)}, ProtectsDNS: true},
		},
		Choices: spec.Choices{Endpoints: map[string]netip.AddrPort{"": netip.AddrPortFrom(server, 1)}},
	}
	err := netns.Scratch(func(ns *netns.NS) error {
		killSwitch, err := firewall.Open(ns)
		if err != nil {
			return err
		}
		defer killSwitch.Close()
		_, _, installErr := killSwitch.Install(state.Key{}.Owner(), firewall.PolicyOf(sample))
		differences, compareErr := routing.Routing{NS: ns, Tunnel: sample}.Compare()
		_, routeErr := datapath.Apply(differences)
		return errors.Join(installErr, compareErr, routeErr)
	})
	if err != nil {
		return fmt.Errorf("run as root, on Linux 5.14 or later with nftables, conntrack, NAT and policy routing: %s", fault.Message(err))
	}
	return nil
}

func (d *doctor) engine(wanted spec.Engine) {
	engine, err := wireguard.ChooseEngine(wanted)
	if err != nil && inPod() && wanted != spec.EngineKernel {
		d.check("engine", "the userspace engine will run, if the node has /dev/net/tun", nil)
		return
	}
	d.check("engine", fmt.Sprintf("the %s engine will run", engine), err)
}

func (d *doctor) network(ctx context.Context, n *conflist.Network) {
	c := n.Config
	if c.Engine != spec.EngineNone {
		d.engine(c.Engine)
	}
	var plugins []string
	for _, plugin := range n.Plugins {
		plugins = append(plugins, plugin.Network.Type, plugin.Network.IPAM.Type)
	}
	// A runtime calls these in the network's version, and keybridge its delegate in whichever that speaks.
	chain := slices.Clone(plugins)
	var call *delegate.Call
	if c.Delegate != nil {
		call = c.Delegate.Call(settings.Values{}, nil)
		plugins = append(plugins, call.Type, call.IPAM)
	}
	plugins = slices.DeleteFunc(plugins, func(name string) bool { return name == "" })
	d.check("plugins", strings.Join(plugins, ", "), d.findPlugins(ctx, plugins, chain, n.CNIVersion))
	if call != nil {
		d.delegate(ctx, call)
	}
	d.check("leases", "none is left over", leftLeases(n))
	d.check("state folder", c.StateDir+" is writable", state.Dir(c.StateDir).Writable())
	if c.OrchestratorType == "kubernetes" && c.Chained {
		d.check("cluster ranges", "no pod is outside them", podRange(c))
	} else {
		d.check("forwarding", "nothing is known to stop it",
			errors.Join(ipForward(c), forwardPolicy(ctx, slices.Contains(plugins, "firewall"))))
	}

	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	if c.Orchestrated() {
		d.check("orchestrator", c.OrchestratorType+" answers", c.Orchestrator.Probe(ctx))
	}
	for _, gateway := range c.Gateways {
		d.check("gateway", gateway.String()+" accepts connections", reachGateway(ctx, gateway))
	}
	// A network on which no workload can have a secret needs no store.
	if _, allowed := c.Allow[settings.Secret]; allowed || c.ForcesSecret() || n.Plugins[n.Index].Network.Capabilities[settings.ObjectKey] {
		d.check("store", "the "+c.StoreType+" store answers", c.Store.Probe(ctx))
		c.Store.Close(ctx)
	}
}

func (d *doctor) findPlugins(ctx context.Context, plugins, chain []string, version string) error {
	ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
	defer cancel()
	var problems []error
	for _, plugin := range plugins {
		path, err := invoke.FindInPath(plugin, d.cniPath)
		if err != nil {
			problems = append(problems, fmt.Errorf("%q is not in %q: install it, or give --cni-path", plugin, d.cniPath))
		} else if info, err := invoke.GetVersionInfo(ctx, path, nil); err != nil && inPod() {
			continue // It may need the node's libraries.
		} else if err != nil {
			problems = append(problems, fmt.Errorf("%q does not run; install it again: %w", path, err))
		} else if slices.Contains(chain, plugin) && !slices.Contains(info.SupportedVersions(), version) {
			problems = append(problems,
				fmt.Errorf("%q speaks CNI %s, and runtimes will call it in %s: upgrade it, or take %[3]s out of cniVersions and cniVersion",
					path, strings.Join(info.SupportedVersions(), ", "), version))
		}
	}
	return errors.Join(problems...)
}

func (d *doctor) delegate(ctx context.Context, call *delegate.Call) {
	run := delegate.Runner{Call: call, Path: strings.Join(d.cniPath, ":"), Timeout: pluginTimeout, Log: slog.New(slog.DiscardHandler)}
	if run.Find() != nil {
		return // That has been reported.
	}
	version, err := run.Version(ctx)
	d.check("delegate", fmt.Sprintf("%s is called in CNI %s", call.Type, version), err)
}

func (d *doctor) attachments(dir state.Dir) {
	if d.confined {
		d.check("attachments", notHere, nil)
		return
	}
	reports, err := reconcile.Inspect(dir)
	reconcile.Diagnose(dir, reports)
	problems := []error{err}
	for _, r := range reports {
		for _, flag := range r.Flags {
			problems = append(problems, fmt.Errorf("%s: %s", r.Key, describe(r, flag)))
		}
	}
	d.check("attachments", fmt.Sprintf("%d in %s", len(reports), dir), errors.Join(problems...))
}

func describe(r *reconcile.Report, flag reconcile.Flag) string {
	advice := r.Advice(flag)
	if flag == reconcile.FlagBlocked {
		return r.Reasons[flag] + ": " + advice.Cure
	}
	return strings.TrimPrefix(r.Reasons[flag]+": "+advice.String(), ": ")
}

// reachGateway enrols nothing.
func reachGateway(ctx context.Context, gateway wgconf.Endpoint) error {
	conn, err := (&net.Dialer{Timeout: 3 * time.Second}).DialContext(ctx, "tcp", gateway.String())
	if err != nil {
		return fmt.Errorf("%w: check that keybridge-gateway runs there, and that its port is open for TCP as well as UDP", err)
	}
	return conn.Close()
}
