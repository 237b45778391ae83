package install

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

const (
	// copySuffix ends the name of the installer's conflist, and of no other.
	copySuffix = "-keybridge-chained.conflist"
	// usualCopy sorts after Multus's file, which then takes it for its delegate, and before most others.
	usualCopy = "00-net" + copySuffix
)

// chain writes a copy of the active conflist that sorts before it. The original is never
// edited, because its owner rewrites it, as k3s does at every start. While the original is
// missing or half written, the copy stays as it is.
func (i *Installer) chain() error {
	files, err := conflist.Files(i.ConfDir)
	copies := slices.DeleteFunc(slices.Clone(files), func(path string) bool { return !strings.HasSuffix(path, copySuffix) })
	files = slices.DeleteFunc(files, func(path string) bool { return slices.Contains(copies, path) || delegatesToKeybridge(path) })
	if err != nil || len(files) == 0 {
		return errors.Join(fmt.Errorf("waiting for the cluster's own conflist in %s", i.ConfDir), err)
	}
	original := files[0]
	data, err := i.chained(original, copies)
	switch {
	case errors.Is(err, errCannotWork):
		return errors.Join(err, i.removeCopies(""))
	case err != nil:
		return fmt.Errorf("%s: %s", original, fault.Message(err))
	case data == nil:
		return i.removeCopies("")
	}
	path := filepath.Join(i.ConfDir, usualCopy)
	if path >= original {
		// A '-' sorts before the '.' of the original's extension. Multus passes over a name that starts as its own.
		path = strings.TrimSuffix(original, filepath.Ext(original)) + copySuffix
	}
	// Another installer may have laid the same out in its own way.
	if old, _ := os.ReadFile(path); !strictjson.Equal(old, data) {
		if err := i.write(path, data, 0o600); err != nil {
			return err
		}
	}
	return i.removeCopies(path)
}

// delegatesToKeybridge recognises a Multus that has taken the copy for its delegate, by content or by name.
func delegatesToKeybridge(path string) bool {
	data, _ := conflist.ReadFile(path)
	list, err := conflist.Plugins(data, filepath.Dir(path))
	return err == nil && slices.ContainsFunc(list.Plugins, func(p *libcni.PluginConfig) bool {
		return strings.HasPrefix(p.Network.Type, "multus") && (bytes.Contains(p.Bytes, []byte(`"keybridge"`)) || bytes.Contains(p.Bytes, []byte(copySuffix)))
	})
}

// chained returns the file with keybridge after its plugins, or nil if it has keybridge already.
func (i *Installer) chained(path string, copies []string) ([]byte, error) {
	data, err := conflist.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if _, err := conflist.Parse(data, i.ConfDir, nil); !errors.Is(err, conflist.ErrNoEntry) {
		return nil, err
	}
	list, err := conflist.Plugins(data, i.ConfDir)
	if err == nil {
		err = i.checkBinDir(list)
	}
	if err != nil {
		return nil, err
	}
	fields, appended := strictjson.Parse(list.Bytes, "").Fields(), appendedTo(copies)
	var plugins []json.RawMessage
	for _, plugin := range list.Plugins {
		if !slices.ContainsFunc(appended, func(p *libcni.PluginConfig) bool { return p.Network.Type == plugin.Network.Type }) {
			plugins = append(plugins, plugin.Bytes)
		}
	}
	plugins = append(plugins, fmt.Appendf(nil, `{"type":%q,"capabilities":{%q:true}}`, config.PluginType, config.AnnotationsCapability))
	for _, plugin := range appended {
		plugins = append(plugins, plugin.Bytes)
	}
	// Those of the sub-folder would run after keybridge, and one of them may make the interface.
	if inlined, _ := libcni.NetworkConfFromBytes(list.Bytes); len(inlined.Plugins) < len(list.Plugins) {
		fields["loadOnlyInlinedPlugins"] = json.RawMessage("true")
	}
	fields["plugins"], _ = json.Marshal(plugins)
	data, _ = json.MarshalIndent(fields, "", "  ")
	// A copy that keybridge would refuse, for an old cniVersion say, would stop every pod on the node.
	_, err = conflist.Parse(data, i.ConfDir, nil)
	return append(data, '\n'), err
}

// appendedTo returns the plugins that others, such as a mesh's installer, have put after keybridge in its copy.
func appendedTo(copies []string) []*libcni.PluginConfig {
	if len(copies) == 0 {
		return nil
	}
	data, _ := conflist.ReadFile(copies[0])
	list, err := libcni.NetworkConfFromBytes(data)
	if err != nil {
		return nil
	}
	own := slices.IndexFunc(list.Plugins, func(p *libcni.PluginConfig) bool { return p.Network.Type == config.PluginType })
	if own < 0 {
		return nil
	}
	return list.Plugins[own+1:]
}

func (n Node) removeCopies(keep string) error {
	files, err := libcni.ConfFiles(n.ConfDir, []string{".conflist"})
	for _, path := range files {
		if path != keep && strings.HasSuffix(path, copySuffix) {
			err = errors.Join(err, os.Remove(path))
		}
	}
	return err
}
