package webhook

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/cert"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
)

const (
	// Name is that of the webhook's Service, Secret and MutatingWebhookConfiguration.
	Name = "keybridge-webhook"

	certificateLife = 365 * 24 * time.Hour
	renewBefore     = 90 * 24 * time.Hour
	checkInterval   = 5 * time.Second
	bundleKey       = "ca.crt"
)

// Certificate keeps a self-signed certificate in a Secret, which the replicas share, and its CA
// in the webhook's configuration.
type Certificate struct {
	// Client must not cache: it may read these two objects, but not list their kinds.
	Client    client.Client
	Namespace string

	current atomic.Pointer[tls.Certificate]
}

// Get is for [tls.Config.GetCertificate].
func (c *Certificate) Get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	if current := c.current.Load(); current != nil {
		return current, nil
	}
	return nil, errors.New("there is no certificate yet")
}

// Start works until ctx ends. Of two replicas that write at once, one loses and reads the other's.
func (c *Certificate) Start(ctx context.Context) error {
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		if err := c.reconcile(ctx); err != nil {
			log.FromContext(ctx).Error(err, "cannot keep the certificate up to date")
		}
	}, checkInterval, 0.2, true)
	return nil
}

func (c *Certificate) reconcile(ctx context.Context) error {
	var stored corev1.Secret
	if err := c.Client.Get(ctx, client.ObjectKey{Namespace: c.Namespace, Name: Name}, &stored); err != nil {
		return err
	}
	pair, err := tls.X509KeyPair(stored.Data[corev1.TLSCertKey], stored.Data[corev1.TLSPrivateKeyKey])
	if err != nil || time.Until(pair.Leaf.NotAfter) < renewBefore {
		chain, key, err := cert.GenerateSelfSignedCertKeyWithOptions(cert.SelfSignedCertKeyOptions{
			Host: Name + "." + c.Namespace + ".svc", MaxAge: certificateLife,
		})
		if err != nil {
			return err
		}
		// The old one stays trusted, since other replicas serve it until their next check.
		bundle := slices.Concat(chain, stored.Data[corev1.TLSCertKey])
		stored.Data = map[string][]byte{corev1.TLSCertKey: chain, corev1.TLSPrivateKeyKey: key, bundleKey: bundle}
		if err := c.Client.Update(ctx, &stored); err != nil {
			return err
		}
		return c.reconcile(ctx)
	}
	if err := c.publish(ctx, stored.Data[bundleKey]); err != nil {
		return err
	}
	c.current.Store(&pair)
	return nil
}

func (c *Certificate) publish(ctx context.Context, bundle []byte) error {
	var registration registrationv1.MutatingWebhookConfiguration
	if err := c.Client.Get(ctx, client.ObjectKey{Name: Name}, &registration); err != nil {
		return err
	}
	before, stale := registration.DeepCopy(), false
	for i, hook := range registration.Webhooks {
		stale = stale || !bytes.Equal(hook.ClientConfig.CABundle, bundle)
		registration.Webhooks[i].ClientConfig.CABundle = bundle
	}
	if !stale {
		return nil
	}
	return c.Client.Patch(ctx, &registration, client.StrategicMergeFrom(before))
}
