package reconcile

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
)

// These are the traces that the lab's node cannot be made to show without other programs.
func TestJudge(t *testing.T) {
	own := netip.MustParseAddr("10.88.0.2")
	chain := func(table, name string) firewall.ChainName {
		return firewall.ChainName{Family: "ip", Table: table, Chain: name}
	}
	byPolicy := func(visited ...firewall.ChainName) firewall.Trace {
		return firewall.Trace{Reached: firewall.Routed, StoppedBy: chain("filter", "FORWARD"), ByPolicy: true, Visited: visited}
	}
	untranslated := firewall.Trace{Reached: firewall.Left, Source: own}
	for name, tt := range map[string]struct {
		tracedDatagram
		blocked bool
		says    string
	}{
		"macvlan":         {tracedDatagram{}, false, "not seen on the node"},
		"iptables-legacy": {tracedDatagram{onNode: firewall.Trace{Reached: firewall.Routed}}, true, "in the forwarding of the node, outside nftables"},
		"rp_filter":       {tracedDatagram{onNode: firewall.Trace{Reached: firewall.Admitted}, nodeForwards: true, nodeRoutes: true}, true, "rp_filter"},
		"Docker's policy": {
			tracedDatagram{onNode: byPolicy(chain("filter", "DOCKER-USER"))}, true,
			"which is Docker's: run iptables -I DOCKER-USER -i BRIDGE -j ACCEPT",
		},
		"ufw beside Docker": {
			tracedDatagram{onNode: byPolicy(chain("filter", "DOCKER-USER"), chain("filter", "ufw-before-forward"))}, true, "which is ufw's",
		},
		"Docker's chain in another table": {tracedDatagram{onNode: byPolicy(chain("nat", "DOCKER"))}, true, `ip "filter": accept UDP from 10.88.0.2`},
		"a network policy": {
			tracedDatagram{onNode: firewall.Trace{Reached: firewall.Routed, StoppedBy: chain("filter", "cali-fw-1")}}, true, "NetworkPolicy",
		},
		"a routed network":       {tracedDatagram{onNode: untranslated}, false, "where that address is routed"},
		"an engine's lost rules": {tracedDatagram{onNode: untranslated, wasTranslated: true}, true, "restart docker"},
		"a server on the node":   {tracedDatagram{onNode: firewall.Trace{Reached: firewall.Delivered, Source: own}, masquerades: true}, false, "the server runs"},
	} {
		t.Run(name, func(t *testing.T) {
			tt.hop = routing.NextHop{Link: "eth0", Source: own}
			trace := tt.judge()
			assert.Equal(t, tt.blocked, trace.Blocked)
			assert.Contains(t, trace.String(), tt.says)
		})
	}
}
