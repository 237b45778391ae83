package doctor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/runner/admission"
)

func ipForward(c *config.Config) error {
	value, _ := os.ReadFile("/proc/sys/net/ipv4/ip_forward")
	// bridge turns it on when it first plays the gateway.
	if string(value) == "0\n" && c.Masquerade && (c.Delegate == nil || !c.Delegate.Routes) {
		return errors.New("the node does not forward: set net.ipv4.ip_forward=1")
	}
	return nil
}

func forwardPolicy(ctx context.Context, hasFirewall bool) error {
	var problems []error
	iptablesDrops := iptablesStops(ctx, "ip") || iptablesStops(ctx, "ip6")
	for _, c := range firewall.DroppingChains() {
		if c.Name == "FORWARD" {
			iptablesDrops = true
		} else {
			problems = append(problems, fmt.Errorf("the chain %q of the table %q drops what it does not know: "+
				"accept the bridge's traffic there", c.Name, c.Table.Name))
		}
	}
	if iptablesDrops && !hasFirewall {
		problems = append(problems, errors.New(`iptables' FORWARD chain has the policy DROP, as Docker sets it, or ends in a REJECT: `+
			`chain {"type": "firewall"} after keybridge`))
	}
	return errors.Join(problems...)
}

// iptablesStops asks both builds of iptables, where they are installed.
func iptablesStops(ctx context.Context, family string) bool {
	if admission.StopsForwarding(ctx, family+"tables-nft") {
		return true
	}
	// To ask the legacy build for a table is to make it.
	tables, _ := os.ReadFile("/proc/net/" + family + "_tables_names")
	return bytes.Contains(tables, []byte("filter\n")) && admission.StopsForwarding(ctx, family+"tables-legacy")
}
