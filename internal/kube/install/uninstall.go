package install

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/datapath/cgroup"
)

// Uninstall takes keybridge out of the chain. Once no attachment needs the plugin, it removes that and
// all its files too. cachesChain is for a runtime that sends DEL to the plugins that it sent ADD.
func (n Node) Uninstall(cachesChain bool) error {
	keys, err := n.State.All()
	if err = errors.Join(n.removeCopies(""), err); err != nil {
		return err
	}
	var needed []string
	for _, key := range keys {
		// A chained attachment without a tunnel has nothing but its record.
		switch r, err := n.State.Load(key); {
		case r != nil && r.Revision().Secret != nil && r.Revision().Secret.Pod != "":
			needed = append(needed, r.Revision().Secret.Namespace+"/"+r.Revision().Secret.Pod)
		case err != nil || r != nil && (cachesChain || r.Delegate != nil || r.AnyTunnel() != nil || len(r.Masquerade) > 0):
			needed = append(needed, key.String())
		}
	}
	if len(needed) > 0 {
		return fmt.Errorf("keybridge is out of the chain, but %d attachments still need the plugin (%.300s): delete their pods, or drain the node", len(needed), strings.Join(needed, ", "))
	}
	paths := []string{filepath.Join(n.BinDir, config.PluginType), filepath.Join(n.ConfigDir, config.PinnedFile), n.kubeconfig()}
	for _, path := range paths {
		err = errors.Join(err, os.RemoveAll(path))
	}
	cgroup.RemoveParent()
	return errors.Join(err, n.State.Clear())
}
