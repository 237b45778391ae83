package install

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"

	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// An object is a network or a plugin in a neighbour's file. All that is not edited stays as it is, and
// a key of another type than is expected counts as absent.
type object map[string]json.RawMessage

// readObject returns nil for a file that holds none.
func readObject(path string) (o object) {
	data, _ := conflist.ReadFile(path)
	_ = json.Unmarshal(data, &o)
	return o
}

func (o object) text(key string) (text string) {
	_ = json.Unmarshal(o[key], &text)
	return text
}

func (o object) objects(key string) (list []object) {
	if json.Unmarshal(o[key], &list) != nil {
		return nil
	}
	return list
}

// plugins returns a list of one for a file that has a single plugin and no list.
func (o object) plugins() []object {
	if o["plugins"] == nil {
		return []object{o}
	}
	return o.objects("plugins")
}

func (o object) types() (types []string) {
	for _, plugin := range o.plugins() {
		types = append(types, plugin.text("type"))
	}
	return types
}

func (o object) editEach(key string, edit func(object)) {
	list := o.objects(key)
	for _, item := range list {
		edit(item)
	}
	if list != nil {
		o[key], _ = json.Marshal(list)
	}
}

func (o object) dropPlugins(types ...string) {
	list := o.objects("plugins")
	if list == nil {
		return
	}
	list = slices.DeleteFunc(list, func(plugin object) bool { return slices.Contains(types, plugin.text("type")) })
	o["plugins"], _ = json.Marshal(list)
}

// editFile replaces a neighbour's file in one step, and only if edit changes something.
func editFile(path string, edit func(network object)) error {
	before, err := conflist.ReadFile(path)
	if err != nil {
		return err
	}
	var network object
	if err := json.Unmarshal(before, &network); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	edit(network)
	after, _ := json.MarshalIndent(network, "", "  ")
	if strictjson.Equal(before, after) {
		return nil
	}
	// The file keeps its own mode.
	return renameio.WriteFile(path, append(after, '\n'), 0o600, renameio.WithTempDir(filepath.Dir(path)))
}
