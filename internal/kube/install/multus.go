package install

import (
	"cmp"
	"encoding/json"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
)

// This file gets along with Multus. At its start, that takes the first conflist that is not named as its own for its
// delegate, which may be the copy. The thin plugin's file then has the delegate's content, and the thick one's its path.

const multusFilePrefix = "00-multus"

// multusIn returns Multus's entries in a network. They share nothing with it.
func multusIn(network object) []object {
	return slices.DeleteFunc(network.plugins(), func(plugin object) bool { return !isMultus(plugin) })
}

func isMultus(plugin object) bool { return strings.HasPrefix(plugin.text("type"), "multus") }

func hasMultus(path string) bool { return len(multusIn(readObject(path))) > 0 }

// delegatesToKeybridge recognises a Multus whose delegate has keybridge already.
func delegatesToKeybridge(path string) bool {
	for _, multus := range multusIn(readObject(path)) {
		named := delegateFile(multus, filepath.Dir(path))
		delegates := append(multus.objects("delegates"), readObject(named))
		if isCopy(named) || slices.ContainsFunc(delegates, hasKeybridge) {
			return true
		}
	}
	return false
}

// delegateFile returns the file in dir that Multus names, or nothing. It names it as its own container sees it.
func delegateFile(multus object, dir string) string {
	named := multus.text("clusterNetwork")
	if named == "" {
		return ""
	}
	return filepath.Join(dir, filepath.Base(named))
}

func hasLostDelegate(path string) bool {
	return slices.ContainsFunc(multusIn(readObject(path)), func(multus object) bool {
		named := delegateFile(multus, filepath.Dir(path))
		// It may also name a NetworkAttachmentDefinition.
		return filepath.IsAbs(multus.text("clusterNetwork")) && readObject(named) == nil
	})
}

func hasKeybridge(network object) bool { return slices.Contains(network.types(), config.PluginType) }

// besideMultus lists the plugins of an active file that delegates to the copy. A mesh that is among them has moved on from the copy.
func besideMultus(files []string) []string {
	if len(files) == 0 || !delegatesToKeybridge(files[0]) {
		return nil
	}
	return readObject(files[0]).types()
}

// releaseMultus gives Multus the delegate that it would have without the copy. It would not notice by itself until its next start.
func releaseMultus(files []string, former formerCopy) error {
	original := cmp.Or(former.File, choiceOfMultus(files))
	return editMultus(files, func(multus object) {
		named := multus.text("clusterNetwork")
		if isCopy(named) && original != "" {
			multus["clusterNetwork"], _ = json.Marshal(filepath.Join(filepath.Dir(named), original))
		}
		multus.editEach("delegates", func(delegate object) {
			if delegate[originKey] != nil {
				delete(delegate, originKey)
				delegate.dropPlugins(config.PluginType)
			}
		})
	})
}

// purgeMultus is for a plugin that is about to go. An earlier release's copy has no origin, so releaseMultus does not know it.
func purgeMultus(dir string) error {
	files, err := conflist.Files(dir)
	if err != nil {
		return err
	}
	return editMultus(files, func(multus object) {
		multus.editEach("delegates", func(delegate object) { delegate.dropPlugins(config.PluginType) })
	})
}

func choiceOfMultus(files []string) string {
	for _, path := range files {
		name := filepath.Base(path)
		if !isCopy(name) && !strings.HasPrefix(name, multusFilePrefix) {
			return name
		}
	}
	return ""
}

// editMultus changes Multus's entries in the files that delegate to keybridge.
func editMultus(files []string, edit func(multus object)) (err error) {
	editIfMultus := func(plugin object) {
		if isMultus(plugin) {
			edit(plugin)
		}
	}
	for _, path := range files {
		if !delegatesToKeybridge(path) {
			continue
		}
		err = errors.Join(err, editFile(path, func(network object) {
			editIfMultus(network)
			network.editEach("plugins", editIfMultus)
		}))
	}
	return err
}
