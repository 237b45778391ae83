// Package install puts keybridge on a Kubernetes node from inside a pod, and keeps it there.
package install

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/renameio/v2"
	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/kube"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// interval is short, because a pod that starts on a stale copy of the conflist keeps it.
const interval = 500 * time.Millisecond

// Node says where a node keeps its files.
type Node struct {
	BinDir, ConfDir string
	// ConfigDir is one of [config.PinnedDirs].
	ConfigDir string
	State     state.Dir
}

func (n Node) kubeconfig() string { return filepath.Join(n.ConfigDir, "kubeconfig") }

// Installer keeps the plugin, its policy, its credential and its place in the chain up to date.
type Installer struct {
	Node
	kube.API
	// Plugin is the binary to install.
	Plugin string
	// Policy is a file with the operator's part of pinned.json. It may be empty.
	Policy string
	// NodeTickets is a folder with the cluster's tickets. It may be empty.
	NodeTickets string
	// ClusterCIDRs and ClusterDNS are what the operator has given for [Facts]. An empty one is discovered.
	ClusterCIDRs, ClusterDNS []string
	// Chain is false where pods get keybridge only through Multus.
	Chain bool
	// Remove makes it take keybridge off the node instead.
	Remove bool
	Server string
	// ServiceAccountDir has the pod's token, which the kubelet renews, and ca.crt.
	ServiceAccountDir string
	// TokenAccount is the service account that the plugin acts as. If it is empty, that is the pod's own.
	TokenAccount string
	Log          *slog.Logger

	ready atomic.Bool
	// runtime is the name of the node's, once that is known.
	runtime    string
	askRuntime *rate.Limiter
	granted    secret.Value
	renewAt    time.Time
	tokenErr   error
	discovery  discovery
}

// Ready reports whether the latest round found and wrote everything.
func (i *Installer) Ready() bool { return i.ready.Load() }

// Run works until ctx ends, and then leaves all as it is: a pod that starts while the installer
// is being upgraded must still meet the plugin.
func (i *Installer) Run(ctx context.Context) error {
	i.askRuntime = rate.NewLimiter(rate.Every(time.Minute), 1)
	if err := i.installPlugin(); err != nil {
		return fmt.Errorf("cannot install the plugin: %w", err)
	}
	if i.NodeTickets != "" && !i.Remove {
		go i.followTickets(ctx)
	}
	finishStartUp := sync.OnceFunc(func() { go i.finishStartUp(ctx) })
	var last fault.Last
	for {
		err := i.round(ctx)
		i.ready.Store(err == nil)
		if err == nil && !i.Remove {
			finishStartUp()
		}
		if last.IsNew(err) {
			i.Log.Warn("not ready: " + fault.Message(err))
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(interval):
		}
	}
}

func (i *Installer) installPlugin() error {
	if i.Remove {
		return nil
	}
	plugin, err := os.ReadFile(i.Plugin)
	if err != nil {
		return err
	}
	return i.write(filepath.Join(i.BinDir, config.PluginType), plugin, 0o755)
}

func (i *Installer) round(ctx context.Context) error {
	unfit := i.checkNode(ctx)
	if i.Remove {
		return i.Uninstall(i.runtime == "cri-o")
	}
	pinned := filepath.Join(i.ConfigDir, config.PinnedFile)
	err := errors.Join(i.writeKubeconfig(ctx), i.writePinned(ctx, pinned))
	// Without a policy the plugin must not be chained. With an outdated policy, the copy must still follow the original.
	_, noPolicy := os.Stat(pinned)
	switch {
	case noPolicy != nil:
		return errors.Join(err, noPolicy)
	case !i.Chain || unfit != nil:
		return errors.Join(err, unfit, i.leaveChain())
	}
	return errors.Join(err, i.chain())
}

func (i *Installer) writePinned(ctx context.Context, path string) error {
	data, err := Pinned(i.Policy, Facts{
		NodeName: i.NodeName, Kubeconfig: i.kubeconfig(),
		Bypass: ClusterList{Given: i.ClusterCIDRs, Find: func() ([]string, error) { return i.findRanges(ctx) }},
		Zones:  ClusterList{Given: i.ClusterDNS, Find: i.findZones},
	})
	if err != nil {
		return err
	}
	return i.write(path, data, 0o644)
}

// write replaces a file in one step, and only if it differs.
func (i *Installer) write(path string, data []byte, mode fs.FileMode) error {
	old, err := os.ReadFile(path)
	if err == nil && bytes.Equal(old, data) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	i.Log.Info("writing", "path", path)
	return renameio.WriteFile(path, data, mode, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
}
