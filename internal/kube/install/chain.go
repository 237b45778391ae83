package install

import (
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

// copySuffix ends the name of the installer's conflist, and of no other.
const copySuffix = "-keybridge-chained.conflist"

// chain writes a copy of the active conflist that sorts before it. The original is never
// edited, because its owner rewrites it, as k3s does at every start. While the original is
// missing or half written, the copy stays as it is.
func (i *Installer) chain() error {
	files, err := libcni.ConfFiles(i.ConfDir, []string{".conflist", ".conf", ".json"})
	files = slices.DeleteFunc(files, func(path string) bool { return strings.HasSuffix(path, copySuffix) })
	if err != nil || len(files) == 0 {
		return errors.Join(fmt.Errorf("waiting for the cluster's own conflist in %s", i.ConfDir), err)
	}
	original := slices.Min(files)
	data, err := chained(original)
	if err != nil {
		return fmt.Errorf("%s: %s", original, fault.Message(err))
	} else if data == nil {
		return i.removeCopies("")
	}
	path := filepath.Join(i.ConfDir, "00"+copySuffix)
	if path >= original {
		// A '-' sorts before the '.' of the original's extension.
		path = strings.TrimSuffix(original, filepath.Ext(original)) + copySuffix
	}
	if err := i.write(path, data, 0o600); err != nil {
		return err
	}
	return i.removeCopies(path)
}

// chained returns the file with keybridge at its end, or nil if it has keybridge already.
func chained(path string) ([]byte, error) {
	data, err := conflist.ReadFile(path)
	if err != nil {
		return nil, err
	}
	dir := filepath.Dir(path)
	if _, err := conflist.Parse(data, dir, nil); !errors.Is(err, conflist.ErrNoEntry) {
		return nil, err
	}
	list, err := conflist.Plugins(data, dir)
	if err != nil {
		return nil, err
	}
	fields := strictjson.Parse(list.Bytes, "").Fields()
	var plugins []json.RawMessage
	for _, plugin := range list.Plugins {
		plugins = append(plugins, plugin.Bytes)
	}
	// Those of the sub-folder would run after keybridge, and one of them may make the interface.
	if inlined, _ := libcni.NetworkConfFromBytes(list.Bytes); len(inlined.Plugins) < len(plugins) {
		fields["loadOnlyInlinedPlugins"] = json.RawMessage("true")
	}
	entry := fmt.Appendf(nil, `{"type":%q,"capabilities":{%q:true}}`, config.PluginType, config.AnnotationsCapability)
	fields["plugins"], _ = json.Marshal(append(plugins, entry))
	data, _ = json.MarshalIndent(fields, "", "  ")
	// A copy that keybridge would refuse, for an old cniVersion say, would stop every pod on the node.
	_, err = conflist.Parse(data, dir, nil)
	return append(data, '\n'), err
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
