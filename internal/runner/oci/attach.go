package oci

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	current "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

// podmanDomain is the one under which podman's resolver has the neighbours' names.
const podmanDomain = "dns.podman"

var errNoInterface = errors.New("the container has no interface for a tunnel to run over: give it a network other than none")

// protect returns nil once a container that has been created may run.
func (w *wrapper) protect(ctx context.Context, b *bundle, s containerState) error {
	c, err := w.container(b)
	if err != nil {
		return err
	}
	needed, err := c.needsTunnel()
	if !needed || err != nil {
		return err
	}
	if c.spec.Process.Capabilities.has(netRaw) {
		return errors.New("it was created before its namespace had a tunnel, and so has kept NET_RAW: stop it, and start it again")
	}
	if err := w.policy().checkNetAdmin(b); err != nil {
		return err
	}
	ns, err := netns.Open(s.netns())
	if err != nil {
		return err
	}
	defer ns.Close()
	// The members of a pod can start side by side.
	if err := unix.Flock(ns.Fd(), unix.LOCK_EX); err != nil {
		return err
	}
	owner, err := tunnelOwner(ns.Path)
	if err != nil {
		return err
	}
	holder := s
	infra, isMember := c.infra(s)
	if isMember && owner == "" {
		holder = infra
	}
	u, noInterface := findUnderlay(ns)
	own := (state.Key{Network: network, ContainerID: holder.ID, IfName: u.name}).Owner()
	getTunnel := func() error { return w.attach(ctx, c, holder, u) }
	switch {
	case owner != "" && owner != own:
		getTunnel = func() error { return c.checkShared(owner) }
	case c.values.Secret == "":
		return errNoSecret
	case owner == "" && isInUse(ns, holder):
		return c.errJoinsPlain()
	case noInterface != nil:
		return noInterface
	}
	if err := CheckGluetunVariables(strings.Join(c.spec.Process.Env, "\n")); err != nil {
		printToStderrOf(s.Pid, "keybridge: warning: "+err.Error())
	}
	if c.onPort == "" {
		return getTunnel()
	}
	return w.withPortHook(c, cmp.Or(owner, own), s, getTunnel)
}

func (c *container) errJoinsPlain() error {
	if c.sandboxID() != "" {
		return errors.New("another member of its pod runs without a tunnel: " +
			"give every member the secret and this runtime, and restart the pod")
	}
	return errors.New("it joins a container that has no tunnel: give that one the secret and this runtime")
}

// attach calls ADD for the container that holds the namespace.
func (w *wrapper) attach(ctx context.Context, c *container, holder containerState, u underlay) error {
	keepsDNS := c.values.DNS == settings.DNSKeep
	shutsResolver := !keepsDNS && c.dockerAsksFromNode(holder.Pid)
	attachment, err := w.attachment(c, holder, u, shutsResolver)
	if err != nil {
		return err
	}
	dns, err := attachment.Add(ctx)
	if err != nil || keepsDNS || len(dns.Nameservers) > 0 {
		return err
	}
	servers, _ := runner.ReadResolvConf(c.source("/etc/resolv.conf"))
	if slices.ContainsFunc(servers, u.isNeighbour) || shutsResolver && hasDockersResolver(holder.Pid) {
		return errors.New("the secret names no DNS server, so the engine's resolver would look every name up around the tunnel: " +
			"add DNS to the WireGuard file, or accept that with --annotation keybridge/dns=keep")
	}
	return nil
}

// checkShared lets a container use the tunnel of one whose namespace it joins.
func (c *container) checkShared(owner string) error {
	dir := state.Dir(c.config.StateDir)
	keys, err := dir.All()
	var r *state.Record
	if i := slices.IndexFunc(keys, func(key state.Key) bool { return key.Owner() == owner }); i >= 0 {
		r, _ = dir.Load(keys[i])
	}
	if r == nil || r.Phase != state.Ready || r.Revision().Secret == nil {
		return errors.Join(errors.New("it joins a container whose tunnel is not there: start that one first"), err)
	}
	if c.hasOwnSecret && c.values.Secret != r.Revision().Secret.Name {
		return errors.New("it joins a container with another secret, and a namespace has one tunnel: leave its own secret out")
	}
	return nil
}

// attachment returns a container's, with the result that a plugin before keybridge would have given.
func (w *wrapper) attachment(c *container, s containerState, u underlay, shutsResolver bool) (attachment runner.Attachment, err error) {
	result := current.Result{CNIVersion: "1.0.0", Interfaces: []*current.Interface{{Name: u.name, Sandbox: s.netns()}}}
	for _, address := range u.addresses {
		result.IPs = append(result.IPs, &current.IPConfig{Interface: new(0), Address: *netipx.PrefixIPNet(address)})
	}
	// A container's neighbours stay in reach, unless the operator says otherwise.
	defaults := strictjson.Parse(w.policy().entry["defaults"], "").Fields()
	if defaults["bypass"] == nil && len(u.subnets) > 0 {
		defaults["bypass"], _ = json.Marshal(u.subnets)
	}

	attachment = runner.Attachment{Args: c.args, CacheDir: filepath.Join(c.dir, "keybridge")}
	attachment.ContainerID = s.ID
	attachment.NetNS = s.netns()
	attachment.IfName = u.name
	attachment.CapabilityArgs = map[string]any{config.AnnotationsCapability: c.annotations}
	if zones := c.zonesBeside(u); zones != nil {
		attachment.CapabilityArgs[settings.ObjectKey] = map[settings.Name][]string{settings.Zones: zones}
	}
	if name := c.name(); placeholder.IsName(name) {
		attachment.Args = append(attachment.Args,
			cniargs.Pair{Key: "K8S_POD_NAME", Value: name}) // This is where podman's own CNI backend puts it.
	}
	tunnel := strictjson.Parse(w.policy().entry["tunnel"], "").Fields()
	if shutsResolver {
		tunnel["shutDockerResolver"] = []byte("true")
	}
	if tunnel["shareWhen"] == nil {
		tunnel["shareWhen"], _ = json.Marshal(resolve.ShareOneFile)
	}
	more := map[string]any{"prevResult": &result, "defaults": defaults, "tunnel": tunnel}
	if c.allow != nil {
		more["allow"] = c.allow
	}
	attachment.List, err = w.policy().list(more)
	return attachment, cmp.Or(err, runner.FindPlugins(config.PluginType))
}

// zonesBeside returns the container's zones together with podman's, in which its neighbours keep their names. Without that, it returns nil.
func (c *container) zonesBeside(u underlay) (zones []string) {
	servers, search := runner.ReadResolvConf(c.source("/etc/resolv.conf"))
	isGiven := slices.ContainsFunc(c.values.Zones, func(zone spec.Zone) bool { return zone.Domain == podmanDomain+"." })
	for _, server := range servers {
		if u.isNeighbour(server) && slices.Contains(search, podmanDomain) && !isGiven {
			zones = append(zones, fmt.Sprint(podmanDomain, "@", server))
		}
	}
	if zones == nil {
		return nil
	}
	for _, zone := range c.values.Zones {
		zones = append(zones, fmt.Sprint(zone.Domain, "@", zone.Resolver))
	}
	return zones
}
