// Package conflist reads a network's file, and hands keybridge's entry over as a runtime would.
package conflist

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/utils"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// ErrNoEntry is the error for a network that does not call keybridge.
var ErrNoEntry = errors.New(`no plugin has "type": "keybridge", so this network gives no tunnel`)

// Network is a conflist with keybridge in it.
type Network struct {
	*libcni.NetworkConfigList
	// Index is keybridge's place among the plugins.
	Index  int
	Config *config.Config
}

// ReadFile reads a file of the operator's, up to just past the largest limit of any format.
func ReadFile(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, config.MaxSize+1))
	if len(data) > config.MaxSize {
		return nil, fmt.Errorf("the file is over the limit of %d bytes", config.MaxSize)
	}
	return data, err
}

// Load is [ReadFile] and [Parse].
func Load(path string, capabilities map[string]json.RawMessage) (*Network, error) {
	data, err := ReadFile(path)
	if err != nil {
		return nil, err
	}
	return Parse(data, filepath.Dir(path), capabilities)
}

// asList returns a conflist as it is, and a single plugin's file as a list of one.
func asList(data []byte) ([]byte, error) {
	if bytes.HasPrefix(data, []byte("\ufeff")) || bytes.IndexByte(data, 0) >= 0 {
		return nil, errors.New("the file has a byte order mark or is UTF-16, which runtimes cannot read: save it as plain UTF-8")
	}
	var top map[string]json.RawMessage
	if err := json.Unmarshal(data, &top); err != nil {
		return nil, fmt.Errorf("the file %w", cmp.Or(strictjson.CheckSyntax(data), errors.New("is not a JSON object")))
	}
	isNetwork := top["plugins"] != nil || top["type"] != nil
	if isNetwork && !bytes.HasPrefix(top["name"], []byte(`"`)) {
		return nil, errors.New(`the network has no name: add one at the top, as in "name": "vpn"`)
	}
	if top["plugins"] != nil || top["type"] == nil {
		return data, nil
	}
	return json.Marshal(map[string]any{"cniVersion": top["cniVersion"], "name": top["name"], "plugins": []json.RawMessage{data}})
}

// Plugins returns a network with all its plugins, as libcni reads it from a file in dir: a list's own,
// and then those of the sub-folder that has the network's name.
func Plugins(data []byte, dir string) (*libcni.NetworkConfigList, error) {
	whole, err := asList(data)
	if err != nil {
		return nil, err
	}
	list, err := libcni.NetworkConfFromBytes(whole)
	// checkList reports a bad name, which could lead anywhere.
	if err != nil || list.LoadOnlyInlinedPlugins || !bytes.Equal(whole, data) || utils.ValidateNetworkName(list.Name) != nil {
		return list, err
	}
	more, err := libcni.NetworkPluginConfsFromFiles(dir, list.Name)
	list.Plugins = append(list.Plugins, more...)
	return list, err
}

// Parse reads a network whose file is in dir. capabilities are the runtime's, and reach keybridge if it declares
// them. The network is nil only if there is no entry to speak of; the error joins all problems.
func Parse(data []byte, dir string, capabilities map[string]json.RawMessage) (*Network, error) {
	list, err := Plugins(data, dir)
	if err != nil {
		return nil, err
	}
	n := &Network{NetworkConfigList: list}
	n.Index = slices.IndexFunc(list.Plugins, isKeybridge)
	if n.Index < 0 {
		return nil, ErrNoEntry
	}
	plugin := list.Plugins[n.Index]
	written := strictjson.Parse(n.entryAsWritten(), "")
	entry := written.Fields()
	entry["name"], _ = json.Marshal(list.Name)
	entry["cniVersion"], _ = json.Marshal(list.CNIVersion)
	granted := maps.Clone(capabilities)
	maps.DeleteFunc(granted, func(name string, _ json.RawMessage) bool { return !plugin.Network.Capabilities[name] })
	if len(granted) > 0 {
		entry["runtimeConfig"], _ = json.Marshal(granted)
	}
	stdin, _ := json.Marshal(entry)
	n.Config, err = config.Parse(stdin)
	err = errors.Join(written.Err(), err)
	return n, errors.Join(fault.Each(fault.CodeOf(err), fmt.Sprintf("plugins[%d].", n.Index), err), n.checkList())
}

// entryAsWritten still has the keys that stand twice, of which libcni keeps the last.
func (n *Network) entryAsWritten() []byte {
	var inlined []json.RawMessage
	_ = json.Unmarshal(strictjson.Parse(n.Bytes, "").Fields()["plugins"], &inlined) // libcni has read them.
	if n.Index < len(inlined) {
		return inlined[n.Index]
	}
	return n.Plugins[n.Index].Bytes
}

func isKeybridge(plugin *libcni.PluginConfig) bool { return plugin.Network.Type == config.PluginType }

// checkList finds what the plugin cannot see from inside its entry.
func (n *Network) checkList() error {
	top := strictjson.Parse(n.Bytes, "")
	if err := utils.ValidateNetworkName(n.Name); err != nil {
		top.Invalid("name", "must start with a letter or digit, and hold only those, '.', '_' and '-'")
	}
	if !slices.Contains(config.Versions.SupportedVersions(), n.CNIVersion) {
		top.Invalid("cniVersion", "must be one of %v", config.Versions.SupportedVersions())
	}
	for _, key := range top.Keys() {
		if own, ok := config.OwnKey(key); ok {
			top.Invalid(key, "has no effect here: put %s inside keybridge's entry", own)
		} else if key == "args" || key == "capabilities" || settings.IsStray(top, key) {
			top.Invalid(key, "has no effect here: it belongs inside keybridge's entry")
		}
	}
	makesInterface := func(p *libcni.PluginConfig) bool { return p.Network.Type != "loopback" }
	if n.Config.Delegate == nil && !slices.ContainsFunc(n.Plugins[:n.Index], makesInterface) {
		top.Invalid(fmt.Sprintf("plugins[%d]", n.Index),
			"nothing makes the interface: add a delegate, or put keybridge after the plugin that does")
	}
	if slices.ContainsFunc(n.Plugins[n.Index+1:], isKeybridge) {
		top.Invalid("plugins", "keybridge is listed twice, and both entries would share one record: keep one")
	}
	return top.Err()
}
