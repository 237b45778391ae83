package runner

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

// Attachment is what a front end hands to libcni for one workload.
type Attachment struct {
	libcni.RuntimeConf
	List     *libcni.NetworkConfigList
	Args     cniargs.Args
	CacheDir string
}

// FindPlugins fails if one of the plugins is missing, and says how to install it.
func FindPlugins(names ...string) error {
	for _, name := range names {
		_, err := invoke.FindInPath(name, conflist.PluginFolders())
		if err == nil {
			continue
		}
		if name == config.PluginType {
			return fault.New(fault.BadConfig,
				"the plugin keybridge is neither in /opt/cni/bin nor beside this program: install keybridge again, or set CNI_PATH")
		}
		return fault.New(fault.BadConfig,
			"the CNI plugin %q is missing: install the package containernetworking-plugins (cni-plugins on Arch and Alpine), "+
				"or unpack a release of github.com/containernetworking/plugins into /opt/cni/bin", name)
	}
	return nil
}

func (c Attachment) cni() (*libcni.CNIConfig, *libcni.RuntimeConf) {
	runtime := c.RuntimeConf
	runtime.Args = [][2]string{{"IgnoreUnknown", "1"}}
	for _, pair := range c.Args {
		runtime.Args = append(runtime.Args, [2]string{pair.Key, pair.Value})
	}
	return libcni.NewCNIConfigWithCacheDir(conflist.PluginFolders(), c.CacheDir, newPluginExec()), &runtime
}

// Add calls ADD, and returns the result's DNS.
func (c Attachment) Add(ctx context.Context) (types.DNS, error) {
	// A ';' in one value would otherwise give another setting.
	if _, err := cniargs.Encode(c.Args); err != nil {
		return types.DNS{}, fault.Each(fault.BadArgs, "", err)
	}
	cni, runtime := c.cni()
	raw, err := cni.AddNetworkList(ctx, c.List, runtime)
	if err != nil {
		return types.DNS{}, unwrap(err)
	}
	result, err := current.NewResultFromResult(raw)
	if err != nil {
		return types.DNS{}, err
	}
	return result.DNS, nil
}

// Del needs no arguments. libcni stops at the first plugin that fails, so each is then called alone: the tunnel goes in any case.
// Another plugin's failure counts only after an ADD that has succeeded. Otherwise it has refused the ADD too, and has nothing to remove.
func (c Attachment) Del(ctx context.Context) error {
	cni, runtime := c.cni()
	wasAdded := c.wasAdded()
	err := cni.DelNetworkList(ctx, c.List, runtime)
	if err == nil || len(c.List.Plugins) == 1 {
		return unwrap(err)
	}
	var problems []error
	for _, plugin := range slices.Backward(c.List.Plugins) {
		err := c.callAlone(ctx, "DEL", plugin)
		if wasAdded || plugin.Network.Type == config.PluginType {
			problems = append(problems, err)
		}
	}
	return errors.Join(problems...)
}

// result is that of the ADD, from then until a DEL has succeeded, and otherwise nil.
func (c Attachment) result() types.Result {
	cni, runtime := c.cni()
	result, _ := cni.GetNetworkListCachedResult(c.List, runtime)
	return result
}

func (c Attachment) wasAdded() bool { return c.result() != nil }

// callAlone calls one plugin of the list as libcni would, and leaves libcni's cache as it is.
func (c Attachment) callAlone(ctx context.Context, verb string, plugin *libcni.PluginConfig) error {
	path, err := invoke.FindInPath(plugin.Network.Type, conflist.PluginFolders())
	if err != nil {
		return err
	}
	more := object{"name": c.List.Name, "cniVersion": c.List.CNIVersion}
	if result := c.result(); result != nil {
		more["prevResult"] = result
	}
	if plugin.Network.Capabilities["portMappings"] && c.CapabilityArgs != nil {
		more["runtimeConfig"] = c.CapabilityArgs
	}
	plugin, err = libcni.InjectConf(plugin, more)
	if err != nil {
		return err
	}
	args := &invoke.Args{
		Command: verb, ContainerID: c.ContainerID, NetNS: c.NetNS, IfName: c.IfName, Path: strings.Join(conflist.PluginFolders(), ":"),
	}
	return unwrap(invoke.ExecPluginWithoutResult(ctx, path, plugin.Bytes, args, nil))
}

// unwrap reduces libcni's error to the plugin's own message and code.
func unwrap(err error) error {
	reply, ok := errors.AsType[*types.Error](err)
	if ok && reply.Code != 0 {
		return fault.New(fault.Code(reply.Code), "%s", reply.Error())
	}
	return err
}
