package resolve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// leastKeyLifetime keeps a gateway from having the agent do nothing but replace keys.
const leastKeyLifetime = 5

// families is how many addresses a lease or a name has at most.
const families = 2

// Gateways lists the endpoints that tickets may name. Whoever writes a secret must not choose whom the node calls.
type Gateways []wgconf.Endpoint

func readGateways(o *strictjson.Object) (gateways Gateways) {
	for i, text := range o.Strings("gateways") {
		endpoint, err := wgconf.ParseEndpoint(text)
		if err != nil {
			o.Invalid("gateways", "item %d %v", i+1, err)
		}
		gateways = append(gateways, endpoint)
	}
	return gateways
}

// Check refuses a ticket whose gateway is not listed.
func (g Gateways) Check(ticket *wgconf.Ticket) error {
	if slices.ContainsFunc(g, func(e wgconf.Endpoint) bool { return strings.EqualFold(e.String(), ticket.Endpoint.String()) }) {
		return nil
	}
	return fault.New(fault.Denied,
		"the ticket names the gateway %s, which this network does not list: have the operator add it to gateways", ticket.Endpoint)
}

// server returns the server of a ticket that is not enrolled yet. The node's own, which asks for a profile, need not be listed.
func (g Gateways) server(name string, text []byte, profile string) (spec.Server, error) {
	ticket, err := wgconf.ParseTicket(text)
	if err != nil {
		return spec.Server{}, fault.Each(fault.Unusable, "", err)
	}
	if profile == "" {
		err = g.Check(ticket)
	}
	return spec.Server{
		Name: name, Peers: []spec.Peer{{Host: ticket.Endpoint.Host, Port: ticket.Endpoint.Port}},
		Ticket: spec.Ticket{ID: enrol.TicketID(ticket.Token), Fingerprint: ticket.Fingerprint, Token: ticket.Token, Profile: profile},
	}, err
}

// Enrol registers the server's key for a lease at the gateway. A server without a key gets a new one first.
func (c Completer) Enrol(ctx context.Context, server spec.Server, lease spec.Lease) (spec.Server, error) {
	request := requestFor(server, lease)
	if !server.HasKey() {
		giveNewKey(&server)
	}
	ticket := server.Ticket
	if err := request.PublicKey.UnmarshalText([]byte(server.PublicKey)); err != nil {
		return server, err
	}
	ctx, cancel := context.WithTimeout(ctx, c.EnrolTimeout)
	defer cancel()
	endpoint := wgconf.Endpoint{Host: server.Peers[0].Host, Port: server.Peers[0].Port}
	client := cmp.Or[enrol.Client](c.Client, enrol.HTTPS{})
	grant, err := enrol.Enrol(ctx, client, wgconf.Ticket{Endpoint: endpoint, Fingerprint: ticket.Fingerprint, Token: ticket.Token}, request)
	if err != nil {
		return server, err
	}
	if grant.Profile != ticket.Profile {
		return server, fault.New(fault.Denied, "the gateway %s does not admit workloads by their identity: upgrade it", endpoint)
	}
	l, err := c.layOutGrant(server.Name, asFile(grant, server.PrivateKey, endpoint), grant.Names)
	if err != nil {
		return server, fault.Each(fault.Unusable, fmt.Sprintf("what the gateway %s grants is not usable: ", endpoint), err)
	}
	ticket.KeyLifetime = max(int64(grant.KeyLifetime), leastKeyLifetime)
	ticket.BlocksOtherTraffic = grant.BlocksOtherTraffic
	l.Ticket = ticket
	for _, warning := range l.warnings {
		c.Log.Warn(warning)
	}
	return l.Server, nil
}

func giveNewKey(server *spec.Server) {
	key, _ := wgtypes.GeneratePrivateKey() // It cannot fail.
	server.PrivateKey = secret.NewValue(key.String())
	server.PublicKey = key.PublicKey().String()
	server.Ticket.KeyMade = time.Now().Unix()
}

func (c Completer) layOutGrant(server string, text []byte, granted enrol.Names) (layout, error) {
	file, err := wgconf.Parse(text)
	if err != nil {
		return layout{}, err
	}
	var names []spec.Name
	for _, host := range slices.Sorted(maps.Keys(granted)) {
		if !enrol.IsHostName(host) || len(granted) > enrol.MaxNames || len(granted[host]) > families {
			return layout{}, errors.New("its names are malformed, or over the limit")
		}
		names = append(names, spec.Name{Domain: host + ".", Addresses: granted[host]})
	}
	values := c.Values
	values.Bypass = bypassBeside(names, values)
	l, err := layOut(server, file, values)
	l.Protects = cidr.Either(l.Protects, spec.Protection{Names: names})
	return l, err
}

// bypassBeside keeps the addresses of names in the tunnel, since they lead nowhere else.
func bypassBeside(names []spec.Name, values settings.Values) []netip.Prefix {
	if len(names) == 0 || len(values.Bypass) == 0 {
		return values.Bypass
	}
	return cidr.Subtract(values.Bypass, cidr.OfNames(names))
}

// requestFor returns the request for a lease, still without the public key.
func requestFor(server spec.Server, lease spec.Lease) enrol.Request {
	node, _ := os.Hostname() // The gateway has the node's address too.
	workload := enrol.Workload{Namespace: lease.Namespace, Account: lease.Account, Name: lease.Name, ID: lease.ContainerID, Node: node}
	request := enrol.Request{Lease: lease.ID, Profile: server.Ticket.Profile, Workload: workload.Bounded()}
	for _, address := range server.Addresses[:min(len(server.Addresses), families)] {
		request.Addresses = append(request.Addresses, address.Addr())
	}
	return request
}

// asFile puts a grant through the checks that a file gets. Only an address's zone could be any text.
func asFile(g *enrol.Grant, key secret.Value, endpoint wgconf.Endpoint) []byte {
	list := func(items string) string { return strings.Trim(items, "[]") }
	for i, server := range g.DNS {
		g.DNS[i] = server.WithZone("")
	}
	text := fmt.Appendf(nil, "[Interface]\nPrivateKey = %s\nAddress = %s\nDNS = %s\n",
		key.Reveal(), list(fmt.Sprint(g.Addresses)), list(fmt.Sprint(g.DNS)))
	return fmt.Appendf(text, "[Peer]\nPublicKey = %s\nAllowedIPs = %s\nEndpoint = %s\nPersistentKeepalive = %d\n",
		g.PublicKey, list(fmt.Sprint(g.AllowedIPs)), endpoint, g.Keepalive)
}
