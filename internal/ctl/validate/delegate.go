package validate

import (
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/invoke"

	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spelling"
)

// The reference plugins, by their job.
var (
	interfacePlugins = []string{"bridge", "ptp", "macvlan", "ipvlan", "vlan", "host-device", "tap", "dummy"}
	ipamPlugins      = []string{"host-local", "static", "dhcp"}
	otherPlugins     = []string{"loopback", "portmap", "firewall", "bandwidth", "tuning", "sbr", "vrf"}
)

// delegate checks the names of a delegate and its IPAM plugin. This need not be the node, so a plugin
// that is only unknown draws a warning.
func (c *checker) delegate(source string, n *conflist.Network) {
	if n.Config.Delegate == nil {
		return
	}
	call := n.Config.Delegate.Call(settings.Values{}, nil)
	for _, p := range []struct {
		key, name string
		fitting   []string
	}{{"delegate.type", call.Type, interfacePlugins}, {"delegate.ipam.type", call.IPAM, ipamPlugins}} {
		place := fmt.Sprintf("plugins[%d].%s: ", n.Index, p.key)
		_, missing := invoke.FindInPath(p.name, conflist.PluginFolders())
		_, slip := spelling.Nearest(p.name, p.fitting)
		switch {
		case p.name == "" || slices.Contains(p.fitting, p.name):
		case slices.Contains(slices.Concat(interfacePlugins, ipamPlugins, otherPlugins), p.name):
			c.report(Error, source, place, fmt.Errorf("the plugin %s has another job: use one of %v", p.name, p.fitting))
		case missing == nil:
		case slip || !placeholder.IsName(p.name):
			c.report(Error, source, place, fmt.Errorf("there is no such plugin: %s", spelling.Hint(p.name, p.fitting)))
		default:
			c.warn(source, "%s%q is no reference plugin, and is not installed here: "+
				"check its name, and run keybridgectl doctor on the node", place, p.name)
		}
	}
}
