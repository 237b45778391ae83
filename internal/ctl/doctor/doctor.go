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
	"github.com/keybridge-cni/keybridge/internal/resolve"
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
		d.check("packet sockets", packetSockets(), nil)
	}
	stateDirs, found := d.networks(ctx, paths)
	d.subject = "node"
	if !found {
		d.withoutNetworks(len(paths) > 0)
	}
	stateDirs = append(stateDirs, dir)
	slices.Sort(stateDirs)
	for _, dir := range slices.Compact(stateDirs) {
		d.attachments(dir)
	}
	if !inPod() {
		d.host(ctx, dir)
	}
	return d.results
}

// networks checks those in paths, and returns their state folders. found is true if there is one, valid or not.
func (d *doctor) networks(ctx context.Context, paths []string) (stateDirs []state.Dir, found bool) {
	if len(paths) == 0 {
		paths = conflist.Folders()
	}
	for _, path := range paths {
		files, isFolder := filesAt(path)
		for _, file := range files {
			network, err := conflist.Load(file, nil)
			if isFolder && errors.Is(err, conflist.ErrNoEntry) {
				continue
			}
			found = true
			d.subject = file
			d.check("configuration", "is valid", err)
			if err == nil {
				d.network(ctx, network)
				stateDirs = append(stateDirs, state.Dir(network.Config.StateDir))
			}
		}
	}
	return stateDirs, found
}

func filesAt(path string) (files []string, isFolder bool) {
	info, err := os.Stat(path)
	if err != nil || !info.IsDir() {
		return []string{path}, false
	}
	files, _ = conflist.Files(path)
	return files, true
}

// withoutNetworks is for a node that has none, which is a fault only where one is expected.
func (d *doctor) withoutNetworks(wereNamed bool) {
	d.engine(spec.EngineAuto)
	if wereNamed || inPod() {
		d.check("configuration", "", errors.New("no conflist here has keybridge in it: name the file or its folder"))
		return
	}
	const needsNone = "no conflist uses keybridge, and programs and containers need none. To check a conflist, name it or its folder"
	d.check("configuration", needsNone, runner.FindPlugins(config.PluginType, "bridge", "host-local"))
}

func (d *doctor) check(name, whenOK string, err error) {
	for _, one := range fault.List(err) {
		d.results = append(d.results, Result{d.subject, name, false, fault.Printable(one.Error())})
	}
	if err == nil {
		d.results = append(d.results, Result{d.subject, name, true, whenOK})
	}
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
		_, routeErr := datapath.Converge(routing.Routing{NS: ns, Tunnel: sample}.Compare)
		return errors.Join(installErr, routeErr)
	})
	if err != nil {
		return fmt.Errorf("run as root, on Linux 5.14 or later with nftables, conntrack, NAT and policy routing: %s", fault.Message(err))
	}
	return nil
}

// packetSockets is no finding either way, since only another kernel would be a cure.
func packetSockets() string {
	if firewall.LacksFrameFilter() {
		return "the kill switch cannot stop them, which takes Linux 5.16 with CONFIG_NETFILTER_EGRESS and CONFIG_IP_ROUTE_CLASSID: " +
			"drop the capability NET_RAW from tunnelled workloads"
	}
	return "the kill switch stops them"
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
	plugins := d.plugins(ctx, n)
	d.check("leases", "none is left over", leftLeases(n))
	d.check("state folder", c.StateDir+" is writable", state.Dir(c.StateDir).Writable())
	if c.OrchestratorType == "kubernetes" && c.Chained {
		d.check("cluster ranges", "Services, pods and the cluster's names are reachable", clusterFacts(c))
	} else {
		hasFirewall := slices.Contains(plugins, "firewall")
		d.check("forwarding", "nothing is known to stop it", errors.Join(ipForward(c), forwardPolicy(ctx, hasFirewall)))
	}
	d.servers(ctx, n)
}

// servers asks those that an ADD on the network would.
func (d *doctor) servers(ctx context.Context, n *conflist.Network) {
	c := n.Config
	ctx, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	if c.Orchestrated() {
		d.check("orchestrator", c.OrchestratorType+" answers", c.Orchestrator.Probe(ctx))
	}
	for _, gateway := range c.Gateways {
		d.check("gateway", gateway.String()+" accepts connections", reachGateway(ctx, gateway))
	}
	if c.NodeTicket != "" {
		d.check("gateway", "it accepts the node's ticket", c.ProbeNodeTicket(ctx))
	}
	// A network on which no workload can have a secret needs no store.
	_, jobMay := c.Allow[settings.Secret]
	runtimeMay := n.Plugins[n.Index].Network.Capabilities[settings.ObjectKey]
	if jobMay || runtimeMay || c.ForcesSecret() {
		d.check("store", "the "+c.StoreType+" store answers", c.Store.Probe(ctx))
		c.Store.Close(ctx)
	}
}

// plugins checks a network's, with its delegate, and returns their names.
func (d *doctor) plugins(ctx context.Context, n *conflist.Network) (names []string) {
	for _, plugin := range n.Plugins {
		names = append(names, plugin.Network.Type, plugin.Network.IPAM.Type)
	}
	// A runtime calls these in the network's version, and keybridge its delegate in whichever that speaks.
	versions := map[string]string{}
	for _, name := range names {
		versions[name] = n.CNIVersion
	}
	var call *delegate.Call
	if n.Config.Delegate != nil {
		call = n.Config.Delegate.Call(settings.Values{}, nil)
		names = append(names, call.Type, call.IPAM)
	}
	names = slices.DeleteFunc(names, func(name string) bool { return name == "" })
	var problems []error
	for _, name := range names {
		problems = append(problems, d.tryPlugin(ctx, name, versions[name]))
	}
	d.check("plugins", strings.Join(names, ", ")+d.otherFolders(names), errors.Join(problems...))
	if call != nil {
		d.delegate(ctx, call)
	}
	return names
}

// otherFolders names those that have one of the plugins, and in which a runtime does not look unless it is told to.
func (d *doctor) otherFolders(names []string) string {
	var folders []string
	for _, name := range names {
		path, err := invoke.FindInPath(name, d.cniPath)
		if folder := filepath.Dir(path); err == nil && folder != "/opt/cni/bin" && !slices.Contains(folders, folder) {
			folders = append(folders, folder)
		}
	}
	if folders == nil || inPod() {
		return ""
	}
	return "; a runtime must look for them in " + strings.Join(folders, " and ")
}

// tryPlugin takes the version that the plugin must speak, or none.
func (d *doctor) tryPlugin(ctx context.Context, name, version string) error {
	path, err := invoke.FindInPath(name, d.cniPath)
	if err != nil {
		return fmt.Errorf("%q is not in %q: install it, or give --cni-path", name, d.cniPath)
	}
	ctx, cancel := context.WithTimeout(ctx, pluginTimeout)
	defer cancel()
	info, err := invoke.GetVersionInfo(ctx, path, nil)
	switch {
	case err != nil && inPod():
		return nil // It may need the node's libraries.
	case err != nil:
		return fmt.Errorf("%q does not run; install it again: %w", path, err)
	case version != "" && !slices.Contains(info.SupportedVersions(), version):
		return fmt.Errorf("%q speaks CNI %s, and runtimes will call it in %s: upgrade it, or take %[3]s out of cniVersions and cniVersion",
			path, strings.Join(info.SupportedVersions(), ", "), version)
	}
	return nil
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
	reports, err := reconcile.Inspect(dir, resolve.Missing)
	reconcile.Diagnose(dir, reports)
	problems := []error{err}
	for _, r := range reports {
		for _, flag := range r.Flags {
			problems = append(problems, fmt.Errorf("%s: %s", dir.Label(r.Key), describe(r, flag)))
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
