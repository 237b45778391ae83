package install

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/kube"
)

// errCannotWork marks a node on which a chained keybridge would fail every pod.
var errCannotWork = errors.New("keybridge stays out of the chain, and pods that ask for a tunnel do not start here")

// checkBinDir refuses a folder that lacks the network's first plugin, since the runtime cannot be using that folder.
func (n Node) checkBinDir(list *libcni.NetworkConfigList) error {
	if len(list.Plugins) == 0 {
		return errors.New("it has no plugin")
	}
	first := typeOf(list.Plugins[0])
	if !n.hasPlugin(first) {
		return fmt.Errorf("%w: the plugin %q is not in %s, so that is not the runtime's folder; mount the right one there",
			errCannotWork, first, n.BinDir)
	}
	return nil
}

func (n Node) hasPlugin(name string) bool {
	// A link may lead to where this container cannot see.
	_, err := os.Lstat(filepath.Join(n.BinDir, name))
	return err == nil
}

// nodeObject is what the installer reads of its node.
type nodeObject struct {
	Metadata struct{ ResourceVersion string }
	Spec     struct{ Taints []kube.Object }
	Status   struct {
		NodeInfo struct{ ContainerRuntimeVersion string }
	}
}

func (i *Installer) nodePath() string { return "/api/v1/nodes/" + url.PathEscape(i.NodeName) }

// checkNode refuses a kernel or a runtime that the plugin cannot serve. Where the API server does not
// say which runtime it is, the plugin's own refusals have to do.
func (i *Installer) checkNode(ctx context.Context) error {
	if err := netns.Supported(); err != nil {
		return fmt.Errorf("%w: %w", errCannotWork, err)
	}
	if i.runtime == "" && i.askRuntime.Allow() {
		var node nodeObject
		_ = i.Send(ctx, http.MethodGet, i.nodePath(), nil, &node)
		i.runtime, _, _ = strings.Cut(node.Status.NodeInfo.ContainerRuntimeVersion, "://")
	}
	if i.runtime == "docker" {
		return fmt.Errorf("%w: cri-dockerd does not say which pod it starts; use containerd or CRI-O", errCannotWork)
	}
	return nil
}

func isStartupTaint(taint kube.Object) bool {
	return taint["key"] == kube.StartupTaint || taint["key"] == kube.AutoscalerTaint
}

// removeTaints lets pods onto a node that was started with one of keybridge's taints.
func (i *Installer) removeTaints(ctx context.Context) error {
	var node nodeObject
	if err := i.Send(ctx, http.MethodGet, i.nodePath(), nil, &node); err != nil {
		return err
	}
	if !slices.ContainsFunc(node.Spec.Taints, isStartupTaint) {
		return nil
	}
	i.Log.Info("removing the node's start-up taint")
	patch := kube.Object{
		"metadata": kube.Object{"resourceVersion": node.Metadata.ResourceVersion},
		"spec":     kube.Object{"taints": slices.DeleteFunc(node.Spec.Taints, isStartupTaint)},
	}
	return i.Send(ctx, http.MethodPatch, i.nodePath(), patch, nil)
}
