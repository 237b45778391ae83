package oci

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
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
func (w *wrapper) protect(ctx context.Context, b *bundle, s status) error {
	c, err := w.container(b)
	if err != nil {
		return err
	}
	needed, err := c.needsTunnel()
	if !needed || err != nil {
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
	switch {
	case owner != "" && owner != own:
		return c.checkShared(owner)
	case c.values.Secret == "":
		return errNoSecret
	case owner == "" && isInUse(ns, holder):
		return c.errJoinsPlain()
	case noInterface != nil:
		return noInterface
	}
	return w.attach(ctx, c, holder, u)
}

func (c *container) errJoinsPlain() error {
	if c.sandboxID() != "" {
		return errors.New("another member of its pod runs without a tunnel: " +
			"give every member the secret and this runtime, and restart the pod")
	}
	return errors.New("it joins a container that has no tunnel: give that one the secret and this runtime")
}

// attach calls ADD for the container that holds the namespace.
func (w *wrapper) attach(ctx context.Context, c *container, holder status, u underlay) error {
	keepsDNS := c.values.DNS == settings.DNSKeep
	shutsResolver := !keepsDNS && c.dockerAsksFromNode(holder.Pid)
	call, err := w.call(c, holder, u, shutsResolver)
	if err != nil {
		return err
	}
	dns, err := call.Add(ctx)
	if err != nil || keepsDNS || len(dns.Nameservers) > 0 {
		return err
	}
	servers, _ := resolvers(c.source("/etc/resolv.conf"))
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
	if i := slices.IndexFunc(keys, func(key state.Key) bool { return key.Owner() == owner }); i >= 0 {
		r, _ := dir.Load(keys[i])
		if r != nil && r.Phase == state.Ready && r.Revision().Secret != nil {
			if c.hasOwnSecret() && c.values.Secret != r.Revision().Secret.Name {
				return errors.New("it joins a container with another secret, and a namespace has one tunnel: leave its own secret out")
			}
			return nil
		}
	}
	return errors.Join(errors.New("it joins a container whose tunnel is not there: start that one first"), err)
}

// An underlay is what the engine has made.
type underlay struct {
	// name is that of the interface with the default route, and addresses are its own.
	name      string
	addresses []netip.Prefix
	// subnets holds those of every interface.
	subnets []netip.Prefix
}

func (u underlay) isNeighbour(addr netip.Addr) bool { return cidr.Set(u.subnets).Contains(addr) }

func findUnderlay(ns *netns.NS) (u underlay, err error) {
	links, linksErr := ns.Netlink.LinkList()
	routes, routesErr := ns.Netlink.RouteList(nil, netlink.FAMILY_ALL)
	if err := errors.Join(linksErr, routesErr); err != nil {
		return u, err
	}
	for _, link := range slices.DeleteFunc(links, func(link netlink.Link) bool {
		return strings.HasPrefix(link.Attrs().Alias, datapath.OwnerPrefix) && wireguard.IsTunnel(link)
	}) {
		present, err := ns.Addresses(link)
		if err != nil {
			return u, err
		}
		var addresses []netip.Prefix
		for _, address := range present {
			prefix, _ := netipx.FromStdIPNet(address.IPNet)
			if !prefix.Addr().IsGlobalUnicast() {
				continue
			}
			addresses = append(addresses, prefix)
			// pasta copies this machine's address, whose subnet is the LAN and has no containers.
			if link.Type() != "tuntap" {
				u.subnets = append(u.subnets, prefix.Masked())
			}
		}
		hasGateway := slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.LinkIndex == link.Attrs().Index && r.Gw != nil })
		if len(addresses) > 0 && (u.name == "" || hasGateway) {
			u.name = link.Attrs().Name
			u.addresses = addresses
		}
	}
	if u.name == "" {
		return u, errNoInterface
	}
	return u, nil
}

// call returns the ADD of a container, with the result that a plugin before keybridge would have given.
func (w *wrapper) call(c *container, s status, u underlay, shutsResolver bool) (call runner.Call, err error) {
	result := current.Result{CNIVersion: "1.0.0", Interfaces: []*current.Interface{{Name: u.name, Sandbox: s.netns()}}}
	for _, address := range u.addresses {
		result.IPs = append(result.IPs, &current.IPConfig{Interface: new(0), Address: *netipx.PrefixIPNet(address)})
	}
	// A container's neighbours stay in reach, unless the operator says otherwise.
	defaults := strictjson.Parse(w.policy.entry["defaults"], "").Fields()
	if defaults["bypass"] == nil {
		defaults["bypass"], _ = json.Marshal(u.subnets)
	}

	call = runner.Call{Args: c.args, CacheDir: filepath.Join(c.dir, "keybridge")}
	call.ContainerID = s.ID
	call.NetNS = s.netns()
	call.IfName = u.name
	call.CapabilityArgs = map[string]any{config.AnnotationsCapability: c.annotations}
	if zones := c.zonesBeside(u); zones != nil {
		call.CapabilityArgs[settings.ObjectKey] = map[settings.Name][]string{settings.Zones: zones}
	}
	if name := c.name(); placeholder.IsName(name) {
		call.Args = append(call.Args, cniargs.Pair{Key: "K8S_POD_NAME", Value: name}) // This is where podman's own CNI backend puts it.
	}
	tunnel := strictjson.Parse(w.policy.entry["tunnel"], "").Fields()
	if shutsResolver {
		tunnel["shutDockerResolver"] = []byte("true")
	}
	more := map[string]any{"prevResult": &result, "defaults": defaults, "tunnel": tunnel}
	if c.allow != nil {
		more["allow"] = c.allow
	}
	call.List, err = w.policy.list(more)
	return call, cmp.Or(err, runner.FindPlugins(config.PluginType))
}

// zonesBeside returns the container's zones together with podman's, in which its neighbours keep their names. Without that, it returns nil.
func (c *container) zonesBeside(u underlay) (zones []string) {
	servers, search := resolvers(c.source("/etc/resolv.conf"))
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
