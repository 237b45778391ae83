package reconcile

import (
	"cmp"
	"iter"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

// One round of handshake probes goes to so many servers, or under order=fastest to so many at once. The next round takes others.
const serversPerRound, fastestOf = 32, 16

// A ranking orders the servers and addresses that a tunnel could use. The picker tries them.
type ranking struct {
	spec *spec.Spec
	// present names the server that the tunnel is to leave, and is empty if there is none.
	present string
	// inUse has the present server's addresses that the tunnel is on, and tried those that it has left since it last answered.
	inUse, tried []netip.Addr
	// blackholed names the servers that have shaken hands and carried nothing, the earliest first.
	blackholed []string
	// isShared reports whether another workload has a public key.
	isShared func(publicKey string) bool
	Criteria
}

// Criteria narrow down a search for another server.
type Criteria struct {
	// Accepts is nil where any server will do.
	Accepts func(server string) bool
	// IsInTurn has order=listed go on from the present server, where it would start again with the preferred ones.
	IsInTurn bool
}

func (c Criteria) accepts(server string) bool { return c.Accepts == nil || c.Accepts(server) }

// A rank goes before the setting order: a server is tried only after all those of a lower rank.
type rank int

const (
	rankOwnKey rank = iota
	rankSharedKey
	rankBlackholed
	rankCount
)

func (r ranking) rankOf(server spec.Server) rank {
	switch {
	case slices.Contains(r.blackholed, server.Name):
		return rankBlackholed
	case r.isShared(server.PublicKey):
		return rankSharedKey
	}
	return rankOwnKey
}

// inOrder returns the servers beside the present one that can get their keys, as the setting order wants them.
// That is by preference and name, from the present one on. It is so for order=fastest too, which only handshake probes can apply.
func (r ranking) inOrder() []spec.Server {
	all := r.spec.Servers
	if r.spec.Order == spec.OrderListed {
		all = slices.SortedStableFunc(slices.Values(all), spec.ByPreference)
	}
	present := cmp.Or(r.spec.Server(r.present), &spec.Server{Name: r.present})
	i, _ := slices.BinarySearchFunc(all, *present, func(a, b spec.Server) int {
		return cmp.Or(spec.ByPreference(a, b), cmp.Compare(a.Name, b.Name))
	})
	servers := slices.DeleteFunc(slices.Concat(all[i:], all[:i]), func(server spec.Server) bool {
		return server.Name == r.present || !server.HasKey() && !server.CanEnrol() || !r.accepts(server.Name)
	})
	if r.spec.Order == spec.OrderRandom {
		rand.Shuffle(len(servers), reflect.Swapper(servers))
	}
	return servers
}

// servers yields those of inOrder by their rank. It ranks each only when it gets there, because other workloads
// claim keys meanwhile, and because the first of a large secret's servers is usually taken.
func (r ranking) servers() iter.Seq[spec.Server] {
	return func(yield func(spec.Server) bool) {
		servers := r.inOrder()
		for rank := range rankCount {
			for _, server := range servers {
				if r.rankOf(server) == rank && !yield(server) {
					return
				}
			}
		}
	}
}

// round returns the servers that get a handshake probe in the round with that number, by their rank.
// The present one comes first if its name may have other addresses.
func (r ranking) round(number int) (ranks [rankCount][]spec.Server) {
	present := r.spec.Server(r.present)
	if present != nil && present.HasKey() && needsResolver(*present) && r.accepts(r.present) {
		ranks[rankOwnKey] = append(ranks[rankOwnKey], *present)
	}
	share := window
	if r.spec.Order == spec.OrderFastest {
		share = spread
	}
	servers := r.inOrder()
	if !r.IsInTurn {
		slices.SortStableFunc(servers, spec.ByPreference)
	}
	for _, server := range share(servers, number) {
		rank := r.rankOf(server)
		ranks[rank] = append(ranks[rank], server)
	}
	slices.SortFunc(ranks[rankBlackholed], func(a, b spec.Server) int {
		return slices.Index(r.blackholed, a.Name) - slices.Index(r.blackholed, b.Name)
	})
	return ranks
}

// window takes a round's servers from one stretch of the list.
func window(servers []spec.Server, round int) []spec.Server {
	windows := slices.Collect(slices.Chunk(servers, serversPerRound))
	if len(windows) == 0 {
		return nil
	}
	return windows[round%len(windows)]
}

// spread takes a round's servers from all over the list, because those of one place stand together in it.
func spread(servers []spec.Server, round int) (some []spec.Server) {
	stride := max(1, (len(servers)+fastestOf-1)/fastestOf)
	for i := round % stride; i < len(servers); i += stride {
		some = append(some, servers[i])
	}
	return some
}

// addresses orders those of the present server's name. It leaves out the ones in use, and puts the tried ones last.
func (r ranking) addresses(all []netip.Addr) []netip.Addr {
	var untried, tried []netip.Addr
	for _, addr := range all {
		switch {
		case slices.Contains(r.inUse, addr):
		case slices.Contains(r.tried, addr):
			tried = append(tried, addr)
		default:
			untried = append(untried, addr)
		}
	}
	return append(untried, tried...)
}

func needsResolver(server spec.Server) bool {
	return slices.ContainsFunc(server.Peers, func(peer spec.Peer) bool {
		_, err := netip.ParseAddr(peer.Host)
		return peer.Host != "" && err != nil
	})
}
