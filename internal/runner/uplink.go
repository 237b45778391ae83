package runner

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/vishvananda/netlink"
)

var errNoUplink = errors.New("this machine has no default route, and without root run cannot start before it has one: " +
	"connect it, or give --wait more time")

// hasRouteTo sends nothing.
func hasRouteTo(addr string) bool {
	routes, _ := netlink.RouteGet(net.ParseIP(addr))
	return len(routes) > 0
}

func hasUplink4() bool { return hasRouteTo("198.51.100.255") }
func hasUplink6() bool { return hasRouteTo("2001:db8::") }

// awaitUplink comes before pasta, which serves only the families that have a route when it starts. If there is no route yet,
// it waits for IPv4's, since IPv6's often comes first. A machine that has only IPv6 already is not held up.
func awaitUplink(ctx context.Context, wait time.Duration) {
	const pause = 100 * time.Millisecond
	if hasUplink6() {
		return
	}
	for deadline := time.Now().Add(wait); !hasUplink4() && time.Now().Before(deadline) && ctx.Err() == nil; {
		time.Sleep(pause)
	}
}
