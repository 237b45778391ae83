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

const (
	// copySuffix ends the name of the installer's conflist, and of no other.
	copySuffix = "-keybridge-chained.conflist"
	// usualCopy sorts after Multus's file, which then takes it for its delegate, and before most others.
	usualCopy = "00-net" + copySuffix
)

var ownEntry = fmt.Appendf(nil, `{"type":%q,"capabilities":{%q:true}}`, config.PluginType, config.AnnotationsCapability)

func isCopy(path string) bool { return strings.HasSuffix(path, copySuffix) }

// chain writes a copy of the active conflist that sorts before it. keybridge is not added to the original,
// because its owner rewrites that, as k3s does at every start.
func (i *Installer) chain() error {
	files, err := conflist.Files(i.ConfDir)
	if err != nil {
		return err
	}
	former := readCopy(files)
	if err := i.propagateRemovals(former); err != nil {
		return err
	}
	first := slices.IndexFunc(files, func(path string) bool { return !isCopy(path) && !delegatesToKeybridge(path) })
	if first < 0 {
		return i.awaitOriginal(former)
	}
	original := files[first]
	data, err := i.chained(original, former, besideMultus(files))
	switch {
	case errors.Is(err, errCannotWork):
		return errors.Join(err, i.leaveChain())
	case err != nil:
		return fmt.Errorf("%s: %s", original, fault.Message(err))
	case data == nil:
		return i.leaveChain()
	}
	return i.replaceCopies(copyPath(original), data)
}

// awaitOriginal leaves the copy as it is, since a CNI that restarts may take its file away for a while.
// If the CNI's plugin or Multus's delegate is gone too, the CNI has been uninstalled, and the copy is removed.
func (i *Installer) awaitOriginal(former formerCopy) error {
	waiting := fmt.Errorf("waiting for the cluster's own conflist in %s", i.ConfDir)
	if len(former.before) == 0 {
		return waiting
	}
	if !i.hasPlugin(typeOf(former.before[0])) || hasLostDelegate(former.path) {
		return errors.Join(waiting, i.leaveChain())
	}
	return waiting
}

func copyPath(original string) string {
	usual := filepath.Join(filepath.Dir(original), usualCopy)
	if usual < original {
		return usual
	}
	// A '-' sorts before the '.' of the original's extension. Multus passes over a name that starts as its own.
	return strings.TrimSuffix(original, filepath.Ext(original)) + copySuffix
}

func (i *Installer) replaceCopies(path string, data []byte) error {
	// Another installer may have written the same JSON in its own layout.
	old, _ := os.ReadFile(path)
	if !strictjson.Equal(old, data) {
		if err := i.write(path, data, 0o600); err != nil {
			return err
		}
	}
	return i.removeCopies(path)
}

// chained returns the file with keybridge after its plugins, or nil if it has keybridge already.
// elsewhere lists the plugins that run from another file, and must not run twice.
func (i *Installer) chained(path string, former formerCopy, elsewhere []string) ([]byte, error) {
	data, err := conflist.ReadFile(path)
	if err != nil {
		return nil, err
	}
	_, err = conflist.Parse(data, i.ConfDir, nil)
	if !errors.Is(err, conflist.ErrNoEntry) {
		return nil, err
	}
	list, err := conflist.Plugins(data, i.ConfDir)
	if err != nil {
		return nil, err
	}
	if err := i.checkBinDir(list); err != nil {
		return nil, err
	}

	from := origin{File: filepath.Base(path), Plugins: typesOf(list.Plugins)}
	appended := without(former.after, elsewhere)
	leftOut := typesOf(former.after)
	if former.File == from.File {
		leftOut = append(leftOut, former.removed()...)
	}
	plugins := slices.Concat(entriesOf(without(list.Plugins, leftOut)), []json.RawMessage{ownEntry}, entriesOf(appended))

	fields := strictjson.Parse(list.Bytes, "").Fields()
	fields["plugins"], _ = json.Marshal(plugins)
	fields[originKey], _ = json.Marshal(from)
	// The plugins of the network's sub-folder would run after keybridge, and one of them may make the interface.
	inlined, _ := libcni.NetworkConfFromBytes(list.Bytes)
	if len(inlined.Plugins) < len(list.Plugins) {
		fields["loadOnlyInlinedPlugins"] = json.RawMessage("true")
	}
	data, _ = json.MarshalIndent(fields, "", "  ")
	// A copy that keybridge would refuse, for an old cniVersion say, would stop every pod on the node.
	_, err = conflist.Parse(data, i.ConfDir, nil)
	return append(data, '\n'), err
}

// leaveChain leaves the node's conflists as they would be had there never been a copy.
func (n Node) leaveChain() error {
	files, err := conflist.Files(n.ConfDir)
	if err != nil {
		return err
	}
	former := readCopy(files)
	if err := n.propagateRemovals(former); err != nil {
		return err
	}
	if err := releaseMultus(files, former); err != nil {
		return err
	}
	return n.removeCopies("")
}

func (n Node) removeCopies(keep string) error {
	files, err := conflist.Files(n.ConfDir)
	for _, path := range files {
		if path != keep && isCopy(path) {
			err = errors.Join(err, os.Remove(path))
		}
	}
	return err
}
