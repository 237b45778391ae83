package store

import "context"

// A Watcher is a store that reports changes.
type Watcher interface {
	// Scope names the secrets that one watch follows together with this one.
	Scope(ref Ref) string
	// Watch follows the scope of ref. It hands seen the store's state at once, and again after each change, so a watch
	// that is begun anew has missed nothing. It returns when ctx ends or the store fails: as denied, if a right is missing.
	Watch(ctx context.Context, ref Ref, seen func(State)) error
}

// A State gives the stamp of each secret in a scope. It is called by one goroutine at a time.
type State func(Ref) Stamp

// A Stamp changes when its secret does. Its Version is empty for one that is not there.
type Stamp struct {
	// Version is the [Item]'s, and More is for the changes that leave that as it is.
	Version, More string
}
