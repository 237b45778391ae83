package runner

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/containernetworking/cni/libcni"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/rootless"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

// object is JSON on its way into a conflist.
type object = map[string]any

// planNetwork fills in the plan's network, and returns the arguments of its ADD.
func (n *Namespace) planNetwork(dir state.Dir, o Options) (_ cniargs.Args, err error) {
	store := n.storeOf(o.source)
	var list object
	switch {
	case o.Network == "":
		list, err = n.builtIn(dir, store, o)
	case n.IsRootless:
		err = errors.New("--network takes root: put sudo before the command, or leave it out")
	default:
		list, err = named(store, o)
	}
	n.Conflist, _ = json.Marshal(list) // It is made of what was read as JSON, and of text.
	return append(cniargs.Args{{Key: "KEYBRIDGE_SECRET", Value: o.source.name}}, o.Args...), err
}

func (n *Namespace) builtIn(dir state.Dir, store object, o Options) (object, error) {
	plugin, err := n.underlay(dir)
	if err != nil {
		return nil, err
	}
	if store == nil && n.IsRootless {
		folder, err := rootless.StoreDir()
		if err != nil {
			return nil, err
		}
		store = object{"dir": folder}
	}
	allow := object{}
	for _, setting := range settings.All() {
		allow[string(setting.Name)] = true
	}
	maps.Copy(plugin, object{
		"type": config.PluginType, "requireSecret": true, "allow": allow,
		"stateDir": dir, "timeout": max(o.wait(), 10*time.Second).String(), "tunnel": object{"shareWhen": resolve.ShareHeldKey},
	})
	// The plugin refuses null.
	if store != nil {
		plugin["store"] = store
	}
	if o.Gateways != nil {
		plugin["gateways"] = o.Gateways
	}
	return object{"cniVersion": "1.0.0", "name": builtInNetwork, "plugins": []object{plugin}}, nil
}

// underlay returns the keys of the plugin's entry that say where the interface comes from.
func (n *Namespace) underlay(dir state.Dir) (object, error) {
	if n.IsRootless {
		return n.chainedOnPasta()
	}
	if err := FindPlugins(config.PluginType, "bridge", "host-local"); err != nil {
		return nil, err
	}
	if err := n.planBridge(dir); err != nil {
		return nil, err
	}
	ipam := object{"type": "host-local", "dataDir": n.file("leases"), "subnet": n.Subnet}
	return object{"masquerade": true, "delegate": object{"type": "bridge", "bridge": n.Bridge, "isDefaultGateway": true, "ipam": ipam}}, nil
}

// named returns an operator's network, which must call keybridge.
func named(store object, o Options) (object, error) {
	path, err := conflist.Find(o.Network)
	if err != nil {
		return nil, err
	}
	network, err := conflist.Load(path, nil)
	switch {
	case err != nil:
		return nil, fault.Each(fault.BadConfig, path+": ", err)
	case len(o.Gateways) > 0:
		return nil, errors.New("--gateway is for the built-in network: put it into this one's gateways")
	case len(o.Publish) > 0 && !slices.ContainsFunc(network.Plugins, func(p *libcni.PluginConfig) bool {
		return p.Network.Capabilities["portMappings"]
	}):
		return nil, fmt.Errorf("%s publishes no ports: chain portmap there", path)
	}
	var plugins []map[string]json.RawMessage
	for _, plugin := range network.Plugins {
		if err := FindPlugins(plugin.Network.Type); err != nil {
			return nil, err
		}
		plugins = append(plugins, strictjson.Parse(plugin.Bytes, "").Fields())
	}
	if store != nil {
		plugins[network.Index]["store"], _ = json.Marshal(store)
	}
	tunnel := strictjson.Parse(plugins[network.Index]["tunnel"], "").Fields()
	tunnel["refuseSharedKey"] = []byte("true")
	plugins[network.Index]["tunnel"], _ = json.Marshal(tunnel)
	return object{"cniVersion": network.CNIVersion, "name": network.Name, "plugins": plugins}, nil
}
