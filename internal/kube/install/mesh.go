package install

import (
	"encoding/json"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/libcni"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
)

// This file preserves the changes that others make to the copy. A mesh's installer takes the first conflist for the cluster's own.
// It moves its plugin to the end of that file, and when it is uninstalled it removes the plugin only from that file.

// originKey is the copy's top-level key for its origin. Runtimes and meshes leave keys alone that they do not know.
const originKey = "keybridgeCopyOf"

// An origin is the original as it was last copied.
type origin struct {
	File    string   `json:"file"`
	Plugins []string `json:"plugins"`
}

// A formerCopy is the copy that a round finds. It is zero where there is none.
type formerCopy struct {
	origin
	path string
	// before and after are the plugins on either side of keybridge.
	before, after []*libcni.PluginConfig
}

func readCopy(files []string) (c formerCopy) {
	first := slices.IndexFunc(files, isCopy)
	if first < 0 {
		return c
	}
	data, _ := conflist.ReadFile(files[first]) // One that cannot be read is replaced.
	list, err := libcni.NetworkConfFromBytes(data)
	if err != nil {
		return c
	}
	own := slices.Index(typesOf(list.Plugins), config.PluginType)
	if own < 0 {
		return c
	}
	c.path = files[first]
	c.before = list.Plugins[:own]
	c.after = list.Plugins[own+1:]
	_ = json.Unmarshal(readObject(c.path)[originKey], &c.origin) // The next copy gets it back if somebody has dropped it.
	return c
}

// removed lists the original's plugins that somebody has taken out of the copy.
// The first plugin never counts, since it makes the interface and so is not a mesh's.
func (c formerCopy) removed() []string {
	if len(c.Plugins) == 0 {
		return nil
	}
	present := typesOf(slices.Concat(c.before, c.after))
	return slices.DeleteFunc(slices.Clone(c.Plugins[1:]), func(name string) bool { return slices.Contains(present, name) })
}

// propagateRemovals takes a plugin out of the original too, once its program is gone. The plugin's own installer has edited
// only the copy, and the original must work when it becomes the active file again.
func (n Node) propagateRemovals(c formerCopy) error {
	gone := slices.DeleteFunc(c.removed(), n.hasPlugin)
	if len(gone) == 0 {
		return nil
	}
	err := editFile(filepath.Join(n.ConfDir, filepath.Base(c.File)), func(network object) {
		network.dropPlugins(gone...)
	})
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func typeOf(plugin *libcni.PluginConfig) string { return plugin.Network.Type }

func typesOf(plugins []*libcni.PluginConfig) (types []string) {
	for _, plugin := range plugins {
		types = append(types, typeOf(plugin))
	}
	return types
}

func entriesOf(plugins []*libcni.PluginConfig) (entries []json.RawMessage) {
	for _, plugin := range plugins {
		entries = append(entries, plugin.Bytes)
	}
	return entries
}

func without(plugins []*libcni.PluginConfig, types []string) []*libcni.PluginConfig {
	return slices.DeleteFunc(slices.Clone(plugins), func(p *libcni.PluginConfig) bool { return slices.Contains(types, typeOf(p)) })
}
