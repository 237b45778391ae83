package main

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/kube/install"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
)

func nodeFlags(cmd *cobra.Command, n *install.Node) {
	cmd.Flags().StringVar(&n.BinDir, "bin-dir", "/opt/cni/bin", "the runtime's folder of plugins")
	cmd.Flags().StringVar(&n.ConfDir, "conf-dir", "/etc/cni/net.d", "the runtime's folder of conflists")
	cmd.Flags().StringVar(&n.ConfigDir, "config-dir", config.PinnedDirs[0],
		"the folder of pinned.json and the kubeconfig. Use "+config.PinnedDirs[1]+" if /etc is read-only")
}

const serviceAccountDir = "/var/run/secrets/kubernetes.io/serviceaccount"

// podServer returns the API server's address inside a pod, and elsewhere nothing.
func podServer() string {
	if host := os.Getenv("KUBERNETES_SERVICE_HOST"); host != "" {
		return "https://" + net.JoinHostPort(host, os.Getenv("KUBERNETES_SERVICE_PORT"))
	}
	return ""
}

func (c *cli) install() *cobra.Command {
	i := new(install.Installer)
	cmd := &cobra.Command{
		Use:     "install",
		Short:   "Install keybridge on a Kubernetes node, as its DaemonSet does",
		Example: "  keybridgectl install\n  keybridgectl install --cluster-cidrs 10.96.0.0/12,10.244.0.0/16",
		Args: cobra.MatchAll(cobra.NoArgs, func(*cobra.Command, []string) error {
			if i.NodeName == "" || i.Server == "" {
				return errors.New("outside the DaemonSet, give --node-name and --server")
			}
			if !slices.Contains(config.PinnedDirs, i.ConfigDir) {
				return fmt.Errorf("--config-dir must be one of %v, where the plugin looks", config.PinnedDirs)
			}
			return nil
		}),
	}
	self, _ := os.Executable()
	nodeFlags(cmd, &i.Node)
	flags := cmd.Flags()
	flags.StringVar(&i.Plugin, "plugin", filepath.Join(filepath.Dir(self), config.PluginType), "the binary to install")
	flags.StringVar(&i.Policy, "policy", "", "a file with the operator's part of pinned.json")
	flags.StringVar(&i.NodeTickets, "node-tickets", "", "a folder with the cluster's tickets, which go to node-tickets in --config-dir")
	flags.StringSliceVar(&i.ClusterCIDRs, "cluster-cidrs", nil,
		"the ranges that go around every tunnel; by default the Services' ranges, from the ServiceCIDR API")
	flags.StringSliceVar(&i.ClusterDNS, "cluster-dns", nil,
		"the cluster's domain and resolver, as cluster.local@10.96.0.10; by default those in this pod's resolv.conf")
	flags.BoolVar(&i.Remove, "uninstall", false, "remove keybridge from the node, and report ready once nothing is left")
	flags.StringVar(&i.TokenAccount, "token-account", "", "the service account for the plugin's own token, which outlives this pod")
	flags.BoolVar(&i.Chain, "chain", true, "chain keybridge after the cluster's CNI; false takes it out again")
	flags.StringVar(&i.NodeName, "node-name", os.Getenv("NODE_NAME"), "this node's name")
	flags.StringVar(&i.Server, "server", podServer(), "the API server, as the node reaches it")
	flags.StringVar(&i.ServiceAccountDir, "service-account-dir", serviceAccountDir, "the folder with token and ca.crt")
	listen := flags.String("listen", "127.0.0.1:9763", "where to serve /readyz")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		listener, err := net.Listen("tcp", *listen)
		if err != nil {
			return err
		}
		ready := &http.Server{ReadHeaderTimeout: 10 * time.Second, Handler: readiness(i)}
		defer ready.Close()
		go func() { _ = ready.Serve(listener) }()
		i.Log = c.logger()
		i.State = c.dir()
		i.Cluster = kubernetes.InPod(i.Server, i.ServiceAccountDir)
		return i.Run(cmd.Context())
	}
	return cmd
}

func readiness(i *install.Installer) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		status := http.StatusServiceUnavailable
		if i.Ready() {
			status = http.StatusOK
		}
		http.Error(w, http.StatusText(status), status)
	}
}

func (c *cli) uninstall() *cobra.Command {
	var n install.Node
	cmd := &cobra.Command{
		Use:     "uninstall",
		Short:   "Undo install on this node, once the DaemonSet is gone",
		Example: "  keybridgectl uninstall --bin-dir /home/kubernetes/bin",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			n.State = c.dir()
			if err := n.Uninstall(true); err != nil {
				return err
			}
			return c.print(map[string]bool{"uninstalled": true}, false, output.Table{{"uninstalled"}})
		},
	}
	nodeFlags(cmd, &n)
	return cmd
}
