package install

import (
	"cmp"
	"encoding/json"
	"errors"
	"path/filepath"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
)

// This file handles Multus. When Multus starts, it takes the first conflist that is not its own for its delegate, and that
// may be keybridge's copy. The thin plugin writes the delegate's content into its file, and the thick plugin the delegate's path.

const multusFilePrefix = "00-multus"

// multusIn returns copies of Multus's entries in a network.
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

// delegateFile returns the file in dir that Multus names, or nothing. Multus gives the path as its own container sees it.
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
func releaseMultus(files []string, former formerCopy) (err error) {
	original := cmp.Or(former.File, choiceOfMultus(files))
	release := func(plugin object) {
		if isMultus(plugin) {
			delegateTo(plugin, original)
		}
	}
	for _, path := range files {
		if delegatesToKeybridge(path) {
			err = errors.Join(err, editFile(path, func(network object) {
				release(network)
				network.editEach("plugins", release)
			}))
		}
	}
	return err
}

// delegateTo replaces the copy's path or its content in Multus's entry with the original's.
func delegateTo(multus object, original string) {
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
}

// choiceOfMultus returns the name of the file that Multus would take for its delegate if there were no copy.
func choiceOfMultus(files []string) string {
	for _, path := range files {
		name := filepath.Base(path)
		if !isCopy(name) && !strings.HasPrefix(name, multusFilePrefix) {
			return name
		}
	}
	return ""
}
