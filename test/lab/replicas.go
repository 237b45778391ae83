package lab

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Replicas are two gateways on one LAN, with one identity and one configuration. Their profile is billing.
//
//	the internet ── lan ─┬─ A  .2      Endpoint .100 and Source .101
//	              .1     └─ B  .3      are on whichever is active
type Replicas struct {
	A, B             *TicketGateway
	Endpoint, Source string
	// Billing is the profile, which both share.
	Billing JSON

	lab *Lab
	lan string
}

// NewReplicas makes the hosts and the identity, and starts nothing.
func (l *Lab) NewReplicas(overrides ...JSON) *Replicas {
	n := l.extraGateways.Add(1)
	subnet := fmt.Sprint("198.18.", n, ".")
	r := &Replicas{Endpoint: subnet + "100", Source: subnet + "101", lab: l, lan: fmt.Sprint("lan", n)}
	r.Billing = JSON{"source": []string{r.Source}}
	l.Internet.Must(func() error { return netlink.LinkAdd(&netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: r.lan}}) })
	l.Internet.Configure(r.lan, subnet+"1/24")
	replica := func(host int) *TicketGateway {
		name := fmt.Sprint("replica", n, "-", host)
		g := &TicketGateway{Host: NewHost(l, l.Path(name)), lab: l, name: name, Own4: fmt.Sprint(subnet, host), Source4: r.Source}
		l.Internet.connect(name, g.Host)
		l.Internet.Configure(name)
		r.Connect(g)
		g.Configure("uplink", g.Own4+"/24")
		g.Route("0.0.0.0/0", subnet+"1")
		g.Config = merge(JSON{
			"endpoint": fmt.Sprint(r.Endpoint, ":", GatewayPort), "subnets": []string{"10.78.0.0/16"}, "stateDir": l.Path(name + "-state"),
			"engine": Engine, "identityFile": l.Path("servers", r.lan+".identity"), "profiles": JSON{"billing": r.Billing},
		}, overrides)
		g.WriteConfig()
		return g
	}
	r.A, r.B = replica(2), replica(3)
	identity, err := r.A.Command("identity").Output()
	require.NoError(l, err)
	l.WriteFile("servers/"+r.lan+".identity", string(identity))
	return r
}

// Declare adds a ticket to A's file, copies its entry to B's, and returns it.
func (r *Replicas) Declare(name string, flags ...string) string {
	ticket := r.A.Ticket(append(flags, "--declare", name, "billing")...)
	r.Share()
	return ticket
}

// Share gives B the tickets that A's file has.
func (r *Replicas) Share() {
	text, err := os.ReadFile(r.lab.Path(r.A.name + ".json"))
	require.NoError(r.lab, err)
	var file struct{ Profiles map[string]JSON }
	require.NoError(r.lab, json.Unmarshal(text, &file))
	r.Billing["tickets"] = file.Profiles["billing"]["tickets"]
	r.B.WriteConfig()
}

// Other returns the replica that is not g.
func (r *Replicas) Other(g *TicketGateway) *TicketGateway {
	if g == r.A {
		return r.B
	}
	return r.A
}

// Cut takes a replica off the LAN. It keeps its carrier, and so does not notice.
func (r *Replicas) Cut(g *TicketGateway) {
	link := r.lab.Internet.Link(g.name)
	r.lab.Internet.Must(func() error { return netlink.LinkSetNoMaster(link) })
}

// Connect puts it back.
func (r *Replicas) Connect(g *TicketGateway) {
	link, lan := r.lab.Internet.Link(g.name), r.lab.Internet.Link(r.lan)
	r.lab.Internet.Must(func() error { return netlink.LinkSetMaster(link, lan) })
}

// MoveTo does what a cloud does with a floating address.
func (r *Replicas) MoveTo(g *TicketGateway) {
	other := r.Other(g)
	uplink := other.Link("uplink")
	for _, address := range []string{r.Source, r.Endpoint} {
		addr, _ := netlink.ParseAddr(address + "/32")
		_ = other.Do(func() error { return netlink.AddrDel(uplink, addr) }) // At first neither has it.
		g.Configure("uplink", address+"/32")
		neighbour := &netlink.Neigh{LinkIndex: r.lab.Internet.Link(r.lan).Attrs().Index, IP: addr.IP}
		_ = r.lab.Internet.Do(func() error { return netlink.NeighDel(neighbour) })
	}
}

// IsActive reports whether a replica has the source.
func (r *Replicas) IsActive(g *TicketGateway) (has bool) {
	g.Must(func() error {
		routes, err := netlink.RouteGet(net.ParseIP(r.Source))
		has = err == nil && routes[0].Type == unix.RTN_LOCAL
		return nil
	})
	return has
}

// Debian holds the packages that scripts/install-e2e.sh unpacks.
var Debian = filepath.Join(Root, ".build", "e2e", "debian")

// StartKeepalived runs Debian's on a replica, with the shipped configuration.
func (r *Replicas) StartKeepalived(g *TicketGateway) {
	r.StartKeepalivedWith(g, r.lab.Shipped("deploy/gateway/keepalived.conf"))
}

// StartKeepalivedWith puts the replicas' link and addresses into a configuration that has the examples', and runs it.
// As on Fedora, keepalived finds no group nogroup.
func (r *Replicas) StartKeepalivedWith(g *TicketGateway, config string) {
	l := r.lab
	config = strings.NewReplacer("eth0", "uplink", "203.0.113.9", r.Endpoint, "203.0.113.10", r.Source).Replace(config)
	pid := l.Path(g.name + "-keepalived")
	const withGroups = `mount --bind "$0" /etc/group; mount --bind "$1" /etc/nsswitch.conf; shift; exec "$@"`
	r.start(g, "unshare", "--mount", "sh", "-ec", withGroups,
		l.WriteFile(g.name+"-group", "root:x:0:\nnobody:x:65534:\n"), l.WriteFile(g.name+"-nsswitch.conf", "passwd: files\ngroup: files\n"),
		Debian+"/usr/sbin/keepalived", "--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--pid", pid, "--vrrp_pid", pid+"-vrrp",
		"--use-file", l.WriteFile(g.name+"-keepalived.conf", config))
}

// StartConntrackd links the replicas, and runs Debian's on both, with the shipped configuration.
func (r *Replicas) StartConntrackd() {
	l := r.lab
	peer, err := os.Open(r.B.Path)
	require.NoError(l, err)
	defer peer.Close()
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.PeerNamespace = "eth1", "eth1", netlink.NsFd(peer.Fd())
	r.A.Must(func() error { return netlink.LinkAdd(veth) })
	addresses := map[*TicketGateway]string{r.A: "192.168.78.1", r.B: "192.168.78.2"}
	for g, own := range addresses {
		g.Configure("eth1", own+"/24")
	}
	for g, own := range addresses {
		edits := strings.NewReplacer(addresses[r.A], own, addresses[r.B], addresses[r.Other(g)], "/run/", l.Path(g.name+"-"), "Syslog on", "Syslog off")
		r.start(g, Debian+"/usr/sbin/conntrackd", "-C", l.WriteFile(g.name+"-conntrackd.conf", edits.Replace(l.Shipped("deploy/gateway/conntrackd.conf"))))
	}
}

// start adds a daemon's output to the replica's log.
func (r *Replicas) start(g *TicketGateway, program string, args ...string) {
	log, err := os.OpenFile(r.lab.Path(g.name+".log"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	require.NoError(r.lab, err)
	defer log.Close()
	cmd := exec.Command(program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	g.Host.Start(cmd)
	r.lab.Cleanup(func() { _ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) })
}
