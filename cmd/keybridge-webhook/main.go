// Keybridge-webhook is the admission webhook for pods with keybridge/ annotations.
package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils/buildversion"
	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/healthz"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	server "sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/kube/install"
	"github.com/keybridge-cni/keybridge/internal/kube/webhook"
	"github.com/keybridge-cni/keybridge/internal/resolve/settings"
)

type options struct {
	webhook.Admitter
	policy, namespace, metrics, health string
	defaults                           []string
	port                               int
}

func main() {
	var o options
	cmd := &cobra.Command{
		Use: "keybridge-webhook", Short: "Admit pods with keybridge/ annotations", Version: buildversion.BuildVersion,
		Args: cobra.NoArgs, SilenceUsage: true,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.policy, "policy", "", "the same file as keybridgectl install's")
	flags.StringArrayVar(&o.defaults, "default", nil, "a setting for pods and service accounts that give none, as mtu=1380")
	flags.StringSliceVar(&o.RuntimeClasses, "runtime-classes", nil, "the runtime classes that a tunnelled pod may name")
	flags.StringVar(&o.GuardImage, "guard-image", "", "the image with keybridgectl")
	flags.StringVar(&o.namespace, "namespace", "keybridge-system", "the namespace of the webhook's Service and Secret")
	flags.IntVar(&o.port, "port", 9443, "the webhook's port")
	flags.StringVar(&o.metrics, "metrics", ":8080", "where to serve /metrics")
	flags.StringVar(&o.health, "health", ":8081", "where to serve /healthz and /readyz")
	_ = cmd.MarkFlagRequired("guard-image")
	if cmd.ExecuteContext(ctrl.SetupSignalHandler()) != nil {
		os.Exit(1)
	}
}

// readPolicy is called for each pod, because the nodes follow the ConfigMap without a restart too.
func (o *options) readPolicy() (*config.Config, error) {
	pinned, err := install.Pinned(o.policy, install.Facts{})
	if err != nil {
		return nil, err
	}
	return config.ParsePolicy(pinned)
}

func (o *options) readDefaults() error {
	o.Defaults = map[string]string{}
	for _, pair := range o.defaults {
		name, value, _ := strings.Cut(pair, "=")
		o.Defaults[settings.AnnotationPrefix+name] = value
	}
	c, err := o.readPolicy()
	if err != nil {
		return err
	}
	layer, err := settings.AnnotationLayer(o.Defaults)
	if err = errors.Join(err, c.Allow.Check([]settings.Layer{layer}, nil)); err != nil {
		return fmt.Errorf("--default: %s", fault.Message(err))
	}
	return nil
}

func (o *options) run(ctx context.Context) error {
	ctrl.SetLogger(logr.FromSlogHandler(slog.NewTextHandler(os.Stderr, nil)))
	if err := o.readDefaults(); err != nil {
		return err
	}
	cluster, err := ctrl.GetConfig()
	if err != nil {
		return err
	}
	direct, err := client.New(cluster, client.Options{})
	if err != nil {
		return err
	}
	certificate := &webhook.Certificate{Client: direct, Namespace: o.namespace}
	hooks := server.NewServer(server.Options{Port: o.port, TLSOpts: []func(*tls.Config){func(c *tls.Config) { c.GetCertificate = certificate.Get }}})
	manager, err := ctrl.NewManager(cluster, ctrl.Options{WebhookServer: hooks, Metrics: metrics.Options{BindAddress: o.metrics}, HealthProbeBindAddress: o.health})
	if err != nil {
		return err
	}
	o.Policy, o.Cache, o.API = o.readPolicy, manager.GetCache(), direct
	manager.GetWebhookServer().Register("/pods", &server.Admission{Handler: &o.Admitter})
	_, err = manager.GetCache().GetInformer(ctx, webhook.NewServiceAccount())
	// The readiness check shakes hands, so it passes only once there is a certificate.
	err = errors.Join(err, manager.Add(certificate), manager.AddHealthzCheck("ping", healthz.Ping), manager.AddReadyzCheck("webhook", hooks.StartedChecker()))
	if err != nil {
		return err
	}
	return manager.Start(ctx)
}
