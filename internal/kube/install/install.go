// Package install puts keybridge on a Kubernetes node from inside a pod, and keeps it there.
package install

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/google/renameio/v2"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// interval is short, because a pod that starts on a stale copy of the conflist keeps it.
const interval = 500 * time.Millisecond

// Node says where a node keeps its CNI files.
type Node struct {
	BinDir, ConfDir string
}

// Installer keeps the plugin, its policy, its credential and its place in the chain up to date.
type Installer struct {
	Node
	// Plugin is the binary to install.
	Plugin string
	// Policy is a file with the operator's part of pinned.json. It may be empty.
	Policy string
	// ClusterCIDRs go around every tunnel, and make dns default to keep.
	ClusterCIDRs []string
	// Chain is false where pods get keybridge only through Multus.
	Chain bool

	NodeName, Server string
	// ServiceAccountDir has the token, which the kubelet renews, and ca.crt.
	ServiceAccountDir string

	Log   *slog.Logger
	ready atomic.Bool
}

// Ready reports whether the latest round found and wrote everything.
func (i *Installer) Ready() bool { return i.ready.Load() }

// Run works until ctx ends, and then leaves all as it is: a pod that starts while the installer
// is being upgraded must still meet the plugin.
func (i *Installer) Run(ctx context.Context) error {
	plugin, err := os.ReadFile(i.Plugin)
	if err == nil {
		err = i.write(filepath.Join(i.BinDir, config.PluginType), plugin, 0o755)
	}
	if err != nil {
		return fmt.Errorf("cannot install the plugin: %w", err)
	}
	for reported := ""; ; {
		err := i.round()
		i.ready.Store(err == nil)
		if message := fault.Message(err); message != reported {
			if reported = message; err != nil {
				i.Log.Warn("not ready: " + message)
			}
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(interval):
		}
	}
}

func (i *Installer) round() error {
	err := errors.Join(i.writeKubeconfig(), i.writePinned())
	// Without a policy the plugin must not be chained. With an older one it must stay current.
	if _, missing := os.Stat(config.PinnedPath); missing != nil {
		return errors.Join(err, missing)
	} else if !i.Chain {
		return errors.Join(err, i.removeCopies(""))
	}
	return errors.Join(err, i.chain())
}

func (i *Installer) writeKubeconfig() error {
	token, tokenErr := os.ReadFile(filepath.Join(i.ServiceAccountDir, "token"))
	ca, caErr := os.ReadFile(filepath.Join(i.ServiceAccountDir, "ca.crt"))
	if err := errors.Join(tokenErr, caErr); err != nil {
		return err
	}
	const layout = `apiVersion: v1
kind: Config
current-context: keybridge
contexts: [{name: keybridge, context: {cluster: keybridge, user: keybridge}}]
clusters: [{name: keybridge, cluster: {server: %q, certificate-authority-data: %q}}]
users: [{name: keybridge, user: {token: %q}}]
`
	data := fmt.Appendf(nil, layout, i.Server, base64.StdEncoding.EncodeToString(ca), bytes.TrimSpace(token))
	return i.write(kubernetes.DefaultKubeconfig, data, 0o600)
}

func (i *Installer) writePinned() error {
	data, err := Pinned(i.Policy, i.NodeName, i.ClusterCIDRs)
	if err != nil {
		return err
	}
	return i.write(config.PinnedPath, data, 0o644)
}

// Pinned makes a valid pinned.json from the operator's policy file, whose path may be empty.
func Pinned(policyPath, nodeName string, clusterCIDRs []string) (_ []byte, err error) {
	text := []byte("{}")
	if policyPath != "" {
		if text, err = os.ReadFile(policyPath); err != nil {
			return nil, err
		}
	}
	policy := strictjson.Parse(text, "policy")
	fields, defaults := policy.Fields(), policy.Object("defaults").Fields()
	fallBack := func(object map[string]json.RawMessage, key string, value any) {
		if object[key] == nil {
			object[key], _ = json.Marshal(value)
		}
	}
	if len(clusterCIDRs) > 0 {
		if defaults["bypass"] != nil {
			policy.Invalid("defaults.bypass", "is given beside the cluster's ranges: put them all in one of the two")
		}
		fallBack(defaults, "bypass", clusterCIDRs)
		fallBack(defaults, "dns", "keep")
	}
	fields["defaults"], _ = json.Marshal(defaults)
	fallBack(fields, "orchestrator", map[string]string{"type": "kubernetes", "nodeName": nodeName})
	fallBack(fields, "store", map[string]string{"type": "kubernetes"})
	data, _ := json.MarshalIndent(fields, "", "  ")
	_, err = config.ParsePolicy(data)
	return append(data, '\n'), errors.Join(policy.Err(), err)
}

// write replaces a file in one step, and only if it differs.
func (i *Installer) write(path string, data []byte, mode fs.FileMode) error {
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, data) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	i.Log.Info("writing", "path", path)
	return renameio.WriteFile(path, data, mode, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
}

// Uninstall takes keybridge out of the chain. Once no attachment is left, it removes the
// plugin and its files too; until then a runtime may need them for DEL.
func (n Node) Uninstall(attachments int) error {
	if err := n.removeCopies(""); err != nil {
		return err
	} else if attachments > 0 {
		return fmt.Errorf("keybridge is out of the chain, but %d attachments still need the plugin: drain the node, and run this again", attachments)
	}
	for _, path := range []string{filepath.Join(n.BinDir, config.PluginType), config.PinnedPath, kubernetes.DefaultKubeconfig} {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
