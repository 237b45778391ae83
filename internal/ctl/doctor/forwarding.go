package doctor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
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
	iptablesDrops := legacyDrops(ctx, "ip") || legacyDrops(ctx, "ip6")
	for _, c := range firewall.DroppingChains() {
		if c.Name == "FORWARD" {
			iptablesDrops = true
		} else {
			problems = append(problems, fmt.Errorf("the chain %q of the table %q drops what it does not know: "+
				"accept the bridge's traffic there", c.Name, c.Table.Name))
		}
	}
	if iptablesDrops && !hasFirewall {
		problems = append(problems, errors.New(`the FORWARD policy is DROP, as Docker sets it: chain {"type": "firewall"} after keybridge`))
	}
	return errors.Join(problems...)
}

// legacyDrops asks the iptables that does not run on nftables, where that is installed.
func legacyDrops(ctx context.Context, family string) bool {
	// To ask for a table is to make it.
	if tables, _ := os.ReadFile("/proc/net/" + family + "_tables_names"); !bytes.Contains(tables, []byte("filter\n")) {
		return false
	}
	rules, _ := exec.CommandContext(ctx, family+"tables-legacy", "--wait", "5", "--list-rules", "FORWARD").Output()
	return bytes.HasPrefix(rules, []byte("-P FORWARD DROP\n"))
}
