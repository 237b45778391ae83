// Keybridge-webhook is the admission webhook for pods with keybridge/ annotations.
package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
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

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/kube/webhook"
	"github.com/keybridge-cni/keybridge/internal/settings"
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
	flags.StringSliceVar(&o.AllowNetAdmin, "allow-net-admin", nil,
		"patterns for the names of containers that may be privileged or have NET_ADMIN in a tunnelled pod, as istio-init,linkerd-*")
	flags.StringVar(&o.GuardImage, "guard-image", "", "the image with keybridgectl")
	flags.StringArrayVar(&o.GuardPullSecrets, "guard-pull-secret", nil,
		"a Secret for that image, which is added to each pod that gets the guard")
	flags.StringVar(&o.namespace, "namespace", "keybridge-system", "the namespace of the webhook's Service and Secret")
	flags.IntVar(&o.port, "port", 9443, "the webhook's port")
	flags.StringVar(&o.metrics, "metrics", ":8080", "where to serve /metrics")
	flags.StringVar(&o.health, "health", ":8081", "where to serve /healthz and /readyz")
	_ = cmd.MarkFlagRequired("guard-image")
	if cmd.ExecuteContext(ctrl.SetupSignalHandler()) != nil {
		os.Exit(1)
	}
}

func (o *options) openPolicy(log *slog.Logger) (*webhook.PolicyFile, error) {
	o.Defaults = map[string]string{}
	for _, pair := range o.defaults {
		name, value, _ := strings.Cut(pair, "=")
		o.Defaults[settings.AnnotationPrefix+name] = value
	}
	layer, err := settings.AnnotationLayer(o.Defaults)
	if err != nil {
		return nil, fmt.Errorf("--default: %s", fault.Message(err))
	}
	return &webhook.PolicyFile{Path: o.policy, Defaults: layer, Log: log}, nil
}

func (o *options) run(ctx context.Context) error {
	handler := slog.NewTextHandler(os.Stderr, nil)
	ctrl.SetLogger(logr.FromSlogHandler(handler))
	policy, err := o.openPolicy(slog.New(handler))
	if err != nil {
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
	useCertificate := func(c *tls.Config) { c.GetCertificate = certificate.Get }
	hooks := server.NewServer(server.Options{Port: o.port, TLSOpts: []func(*tls.Config){useCertificate}})
	manager, err := ctrl.NewManager(cluster, ctrl.Options{
		WebhookServer: hooks, Metrics: metrics.Options{BindAddress: o.metrics}, HealthProbeBindAddress: o.health,
	})
	if err != nil {
		return err
	}
	o.Policy = policy.Read
	o.Cache = manager.GetCache()
	o.API = direct
	manager.GetWebhookServer().Register("/pods", &server.Admission{Handler: &o.Admitter})
	if _, err := manager.GetCache().GetInformer(ctx, webhook.NewServiceAccount()); err != nil {
		return err
	}
	err = errors.Join(
		manager.Add(certificate),
		manager.AddHealthzCheck("ping", healthz.Ping),
		// This one shakes hands, so it passes only once there is a certificate.
		manager.AddReadyzCheck("webhook", hooks.StartedChecker()),
		manager.AddReadyzCheck("policy", func(*http.Request) error { return policy.Ready() }),
	)
	if err != nil {
		return err
	}
	return manager.Start(ctx)
}
