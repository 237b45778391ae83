package main

import (
	"errors"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/kube/install"
)

func nodeFlags(cmd *cobra.Command, n *install.Node) {
	cmd.Flags().StringVar(&n.BinDir, "bin-dir", "/opt/cni/bin", "the runtime's folder of plugins")
	cmd.Flags().StringVar(&n.ConfDir, "conf-dir", "/etc/cni/net.d", "the runtime's folder of conflists")
}

func (c *cli) install() *cobra.Command {
	i := new(install.Installer)
	cmd := &cobra.Command{
		Use:   "install",
		Short: "From a DaemonSet, put keybridge on the node and keep it in the chain",
		Args: cobra.MatchAll(cobra.NoArgs, func(*cobra.Command, []string) error {
			if i.NodeName == "" || i.Server == "" {
				return errors.New("outside the DaemonSet, give --node-name and --server")
			}
			return nil
		}),
	}
	self, _ := os.Executable()
	server := ""
	if host := os.Getenv("KUBERNETES_SERVICE_HOST"); host != "" {
		server = "https://" + net.JoinHostPort(host, os.Getenv("KUBERNETES_SERVICE_PORT"))
	}
	nodeFlags(cmd, &i.Node)
	flags := cmd.Flags()
	flags.StringVar(&i.Plugin, "plugin", filepath.Join(filepath.Dir(self), config.PluginType), "the binary to install")
	flags.StringVar(&i.Policy, "policy", "", "a file with the operator's part of pinned.json")
	flags.StringSliceVar(&i.ClusterCIDRs, "cluster-cidrs", nil, "the ranges of services and pods: they go around tunnels, and dns defaults to keep")
	flags.BoolVar(&i.Chain, "chain", true, "chain keybridge after the cluster's CNI; false takes it out again")
	flags.StringVar(&i.NodeName, "node-name", os.Getenv("NODE_NAME"), "this node's name")
	flags.StringVar(&i.Server, "server", server, "the API server, as the node reaches it")
	flags.StringVar(&i.ServiceAccountDir, "service-account-dir", "/var/run/secrets/kubernetes.io/serviceaccount", "the folder with token and ca.crt")
	listen := flags.String("listen", "127.0.0.1:9763", "where to serve /readyz")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		listener, err := net.Listen("tcp", *listen)
		if err != nil {
			return err
		}
		ready := &http.Server{ReadHeaderTimeout: 10 * time.Second, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			status := map[bool]int{true: http.StatusOK, false: http.StatusServiceUnavailable}[i.Ready()]
			http.Error(w, http.StatusText(status), status)
		})}
		defer ready.Close()
		go func() { _ = ready.Serve(listener) }()
		i.Log = c.logger()
		return i.Run(cmd.Context())
	}
	return cmd
}

func (c *cli) uninstall() *cobra.Command {
	var n install.Node
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Undo install on this node, once the DaemonSet is gone",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			keys, err := c.dir().All()
			if err == nil {
				err = n.Uninstall(len(keys))
			}
			if err != nil {
				return err
			}
			return c.print(map[string]bool{"uninstalled": true}, false, table{{"uninstalled"}})
		},
	}
	nodeFlags(cmd, &n)
	return cmd
}
