// Package sockets looks after a workload's TCP connections when its tunnel changes. A program that only waits for data
// sends nothing, so it would never learn that the way back to it is gone.
package sockets

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"os"
	"time"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// Abandon is for addresses that the tunnel has given up. It aborts their connections. A call that is still being
// made over IPv4 goes on from the tunnel's new address instead, when the kernel next repeats it.
func Abandon(ns *netns.NS, addresses []netip.Prefix) error {
	d, err := openDiag(ns)
	if err != nil {
		return err
	}
	defer d.conn.Close()
	dynamicErr := ns.Do(func() error { return os.WriteFile("/proc/sys/net/ipv4/ip_dynaddr", []byte("1"), 0) })
	established, err := d.list(open, addrsOf(addresses))
	if err != nil {
		return err
	}
	calls, err := d.list(connecting, addrsOf(addresses))
	maps.DeleteFunc(calls, func(f flow, _ socket) bool { return f.local.Addr().Is4() && dynamicErr == nil })
	return cmp.Or(err, d.abortAll(established), d.abortAll(calls))
}

// AbortStuckCalls follows [Abandon]. A call whose program has bound it to one of the addresses cannot go on from another.
// That shows only once the kernel has repeated it, so this waits for that.
func AbortStuckCalls(ctx context.Context, ns *netns.NS, addresses []netip.Prefix) error {
	// The kernel's timers run late by up to an eighth of their time.
	const lateness, longestWait = 100 * time.Millisecond, time.Second
	d, err := openDiag(ns)
	if err != nil {
		return err
	}
	defer d.conn.Close()
	due := map[flow]time.Time{}
	for {
		calls, err := d.list(connecting, addrsOf(addresses))
		if len(calls) == 0 {
			return err
		}
		pause := longestWait
		for f, s := range calls {
			if due[f].IsZero() {
				due[f] = time.Now().Add(s.nextRetry + s.nextRetry/8 + lateness)
			}
			if left := time.Until(due[f]); left > 0 {
				pause = min(pause, left)
				delete(calls, f)
			}
		}
		if err := d.abortAll(calls); err != nil || !sleep(ctx, pause) {
			return err
		}
	}
}

func (d diag) abortAll(sockets map[flow]socket) error {
	for _, s := range sockets {
		if err := d.abort(s); err != nil {
			return err
		}
	}
	return nil
}

func addrsOf(addresses []netip.Prefix) map[netip.Addr]bool {
	addrs := map[netip.Addr]bool{}
	for _, address := range addresses {
		addrs[address.Addr()] = true
	}
	return addrs
}

// sleep returns false once ctx has ended.
func sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-time.After(pause):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
