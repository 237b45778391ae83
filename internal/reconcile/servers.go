package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file chooses among a tunnel's servers: the files and tickets of its secret, and within one the addresses of a name.

// maxTried keeps a name that has new addresses at every look-up from holding the tunnel for good.
const maxTried = 16

// ErrNoOtherServer is the answer to a move that has nowhere to go.
var ErrNoOtherServer = errors.New("there is no other server or address, or none whose key is free and at hand")

// chooseServer keeps the server in use, or else takes the first whose key no other workload uses.
func (t *transition) chooseServer(ctx context.Context) error {
	servers := t.Proposal.Spec.Servers
	use := func(name string, hosts spec.Hosts) error {
		p := *t.Proposal
		t.Proposal, p.Server, p.Hosts = &p, name, hosts
		return t.enrol(ctx)
	}
	lookUpAndUse := func(server *spec.Server) error {
		hosts, err := t.LookUp(ctx, server)
		if err != nil {
			return err
		}
		return use(server.Name, hosts)
	}
	if t.from != nil {
		// It may be half written, and the tunnel has no reason to leave.
		if err := t.Proposal.Unusable[t.from.Choices.Server]; err != nil {
			return err
		}
		if kept := successor(t.from, t.Proposal.Spec); kept != nil {
			switch err := lookUpAndUse(kept); {
			case !errors.As(err, new(notEnrolled)) || t.Add || t.newKey:
				return err
			case kept.HasKey():
				t.stale = err // The secret's other changes need not wait for the gateway.
				return nil
			case t.withDeviceKeys(t.from).HasKeys():
				return err
			default:
				return t.noteEnrolment(t.failOver(ctx, err, kept.Name, use))
			}
		}
	}
	err := t.tryServers(ctx, t.Change, servers, use)
	if !errors.Is(err, ErrNoOtherServer) {
		return err
	}
	// Every key is in use, as it may be while a rolling update overlaps.
	return lookUpAndUse(&servers[0])
}

// failOver revives a dead tunnel at another server than the ticket which has failed with cause.
func (t *transition) failOver(ctx context.Context, cause error, name string, use func(string, spec.Hosts) error) error {
	if t.tryServers(ctx, t.Change, serversAfter(t.Proposal.Spec, name), use) != nil {
		return cause
	}
	return nil
}

// successor returns the server of s that a tunnel is on, by its name or else by its keys, or nil.
func successor(from *spec.Tunnel, s *spec.Spec) *spec.Server {
	if kept := s.Server(from.Choices.Server); kept != nil {
		return kept
	}
	old := from.Server()
	for i, server := range s.Servers {
		if server.PublicKey == old.PublicKey && server.Peers[0].PublicKey == old.Peers[0].PublicKey {
			return &s.Servers[i]
		}
	}
	return nil
}

// tryServers calls use with each of the servers whose key is free and whose name resolves, until one is usable.
func (a *Attachment) tryServers(ctx context.Context, change Change, servers []spec.Server, use func(name string, hosts spec.Hosts) error) error {
	own := ""
	if t := a.Record.Applied; t != nil {
		own = t.Server().PublicKey
	}
	var first error
	for servers = slices.Clone(servers); len(servers) > 0; {
		keys := make([]string, len(servers))
		for i, server := range servers {
			keys[i] = server.PublicKey
		}
		lockCtx, cancel := context.WithTimeout(ctx, a.LockTimeout)
		i, err := a.Entry.ClaimKey(lockCtx, keys, own)
		if cancel(); err != nil || i < 0 {
			return cmp.Or(err, first, ErrNoOtherServer)
		}
		server := servers[i]
		servers = servers[i+1:]
		hosts, err := change.LookUp(ctx, &server)
		if fault.CodeOf(err) == fault.TryAgain {
			servers = slices.DeleteFunc(servers, needsResolver)
		} else if err == nil {
			if err = use(server.Name, hosts); fault.CodeOf(err) != fault.Unusable && !errors.As(err, new(notEnrolled)) {
				return err
			}
		}
		first = cmp.Or(first, fmt.Errorf("%q: %w", server.Name, err))
	}
	return cmp.Or(first, ErrNoOtherServer)
}

func needsResolver(server spec.Server) bool {
	return slices.ContainsFunc(server.Peers, func(peer spec.Peer) bool {
		_, err := netip.ParseAddr(peer.Host)
		return peer.Host != "" && err != nil
	})
}

// keepOwnKey gives up a key that was claimed for a change which did not come about.
func (a *Attachment) keepOwnKey() {
	if t := a.Record.Applied; t != nil {
		_, _ = a.Entry.RegisterKey(t.Server().PublicKey) // At worst another workload passes a free server over.
	}
}

// Move takes the tunnel one step on: to an address of its server that has not been tried, or else to
// the next server. Without a proposal that can be applied, it goes by the record and the device's keys.
func (a *Attachment) Move(ctx context.Context, change Change) error {
	defer a.keepOwnKey()
	from := a.running()
	if change.Proposal != nil {
		change.Proposal = a.recall(change.Proposal, from)
	}
	if change.Proposal == nil || !change.Force && checkNarrowing(from, change.Proposal) != nil {
		change.Proposal, change.Version, change.Folder = &spec.Proposal{Spec: a.withDeviceKeys(from).Spec}, a.Record.Secret.Version, a.Record.Secret.Folder
	}
	p := change.Proposal
	apply := func(name string, hosts spec.Hosts, tried []netip.Addr) error {
		step, next := change, *p
		next.Server, next.Hosts = name, hosts
		step.Proposal, step.KeepEndpoints, step.moves, step.tried = &next, false, true, tried
		err := a.Apply(ctx, step)
		if err == nil {
			a.Changed = append(a.Changed, "moved to "+describeServer(a.Record.Applied))
		}
		return err
	}

	var inUse []netip.Addr
	for _, endpoint := range from.Called() {
		inUse = append(inUse, endpoint.Addr())
	}
	current, hosts, tried := p.Spec.Server(from.Choices.Server), p.Hosts, slices.Concat(from.Choices.Tried, inUse)
	if current == nil || !current.HasKey() {
		hosts = nil
	} else if hosts == nil || p.Server != current.Name {
		hosts, _ = change.LookUp(ctx, current) // Without addresses there are still the other servers.
	}
	if fresh := a.untried(hosts, tried); fresh != nil && len(from.Choices.Tried) < maxTried {
		return apply(current.Name, fresh, tried)
	}
	err := a.tryServers(ctx, change, serversAfter(p.Spec, from.Choices.Server), func(name string, hosts spec.Hosts) error { return apply(name, hosts, nil) })
	if fresh := a.untried(hosts, inUse); fresh != nil && err != nil {
		return apply(current.Name, fresh, inUse)
	}
	return err
}

// untried returns hosts with only the addresses that have a route and have not been tried, for each
// name that has any. It returns nil if no name has.
func (a *Attachment) untried(hosts spec.Hosts, tried []netip.Addr) (fresh spec.Hosts) {
	for host, addrs := range hosts {
		addrs = slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool { return slices.Contains(tried, addr) || !a.reaches(addr) })
		if len(addrs) > 0 {
			if fresh == nil {
				fresh = maps.Clone(hosts)
			}
			fresh[host] = addrs
		}
	}
	return fresh
}

// serversAfter goes round once from the server with that name, and leaves out those that cannot get their keys.
func serversAfter(s *spec.Spec, name string) []spec.Server {
	i, _ := slices.BinarySearchFunc(s.Servers, name, func(server spec.Server, name string) int { return strings.Compare(server.Name, name) })
	return slices.DeleteFunc(slices.Concat(s.Servers[i:], s.Servers[:i]), func(server spec.Server) bool {
		return server.Name == name || !server.HasKey() && !server.CanEnrol()
	})
}

func describeServer(t *spec.Tunnel) string {
	if called := t.Called(); len(called) > 0 {
		return fmt.Sprintf("%s at %s", t.Choices.Server, called[0])
	}
	return t.Choices.Server
}
