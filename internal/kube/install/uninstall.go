package install

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/datapath/cgroup"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// Uninstall takes keybridge out of the chain. Once no attachment needs the plugin, it removes that and
// all its files too. cachesChain is for a runtime that sends DEL to the plugins that it sent ADD.
func (n Node) Uninstall(cachesChain bool) error {
	if err := n.removeFiles(cachesChain); err != nil {
		return err
	}
	cgroup.RemoveParent()
	return n.State.Clear()
}

func (n Node) removeFiles(cachesChain bool) error {
	if err := n.leaveChain(); err != nil {
		return err
	}
	files, _ := conflist.Files(n.ConfDir) // It has just been read.
	// Multus keeps each pod's delegate for its DEL.
	needed, err := n.dependants(cachesChain || slices.ContainsFunc(files, hasMultus))
	if err != nil {
		return err
	}
	if len(needed) > 0 {
		return fmt.Errorf("keybridge is out of the chain, but %d attachments still need the plugin (%.300s): "+
			"delete their pods, or drain the node", len(needed), strings.Join(needed, ", "))
	}
	for _, path := range []string{
		filepath.Join(n.BinDir, config.PluginType), filepath.Join(n.ConfigDir, config.PinnedFile), n.kubeconfig(), n.ticketFolder(),
	} {
		err = errors.Join(err, os.RemoveAll(path))
	}
	return err
}

// dependants names the attachments whose DEL must still find the plugin.
func (n Node) dependants(cachesChain bool) (names []string, err error) {
	keys, err := n.State.All()
	for _, key := range keys {
		r, loadErr := n.State.Load(key)
		switch {
		case r != nil && r.Identity().Pod != "":
			names = append(names, n.State.Describe(key))
		case loadErr != nil || r != nil && (cachesChain || holdsSomething(r)):
			names = append(names, key.String())
		}
	}
	return names, err
}

// holdsSomething is false for a chained attachment without a tunnel, which has nothing but its record.
func holdsSomething(r *state.Record) bool {
	return r.Delegate != nil || r.AnyTunnel() != nil || len(r.Masquerade) > 0
}
