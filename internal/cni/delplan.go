package cni

// maxFailedReleases is how many DELs report a delegate that fails. Later ones succeed, so that
// the workload can go, and leave the record for GC.
const maxFailedReleases = 2

// A history is how much is known of the ADD that a DEL undoes.
type history int

const (
	// noTrace means that no ADD has begun, or that it was refused.
	noTrace history = iota
	// recordLost means that there is a folder or a result, but no record that can be read.
	recordLost
	// addUnfinished means that the record has no result from the delegate.
	addUnfinished
	// addFinished means that the delegate has answered, and holds a lease.
	addFinished
)

// delFacts is what a DEL finds in the state folder and the namespace.
type delFacts struct {
	history history
	// namespace is false when it is gone. link and tunnel are then absent.
	namespace    bool
	link, tunnel owner
	hadTunnel    bool
	// delegates is false when keybridge is chained. hostRules is set for a delegate that keeps
	// firewall rules on the node.
	delegates, hostRules bool
}

// A delegateStep is how the delegate's DEL is run.
type delegateStep int

const (
	skipDelegate delegateStep = iota
	inNamespace
	// withoutNamespace only frees the lease.
	withoutNamespace
	// throughDecoy gives it a stand-in for an interface that is gone.
	throughDecoy
)

type delPlan struct {
	step delegateStep
	// removeTunnel is false where the namespace is gone or has another's tunnel. A worker is stopped in any case.
	removeTunnel bool
}

// planDel decides what a DEL removes.
func planDel(f delFacts) delPlan {
	plan := delPlan{removeTunnel: f.tunnel == ours || f.namespace && f.tunnel == absent && f.hadTunnel}
	// An unlabelled link is another network's if no ADD ever began: a runtime sends DEL after an
	// ADD that was refused for that very link.
	ownLink := f.link == ours || f.link == unlabelled && f.history != noTrace
	switch {
	case !f.delegates:
	case f.hostRules && !ownLink && f.history != noTrace:
		plan.step = throughDecoy
	case !f.namespace || f.link != absent && !ownLink:
		plan.step = withoutNamespace
	default:
		plan.step = inNamespace
	}
	return plan
}

// mayHoldLease reports whether a delegate's failed DEL has to be repeated. silent is set for one that is missing or hung.
// Otherwise nothing is known to be held, and a delegate that refused its ADD may refuse every DEL too.
func mayHoldLease(h history, silent bool) bool {
	return h == addFinished || h == addUnfinished && silent
}
