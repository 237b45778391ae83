package webhook_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	admissionv1 "k8s.io/api/admission/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/kube/webhook"
)

// account is a fake, because a real cache cannot be made to lag. With nil annotations it fails.
type account struct {
	client.Reader
	annotations map[string]string
}

func (a account) Get(_ context.Context, _ client.ObjectKey, object client.Object, _ ...client.GetOption) error {
	if a.annotations == nil {
		return errors.New("not there")
	}
	object.SetAnnotations(a.annotations)
	return nil
}

func TestServiceAccountAndDefaults(t *testing.T) {
	none, tunnel := map[string]string{}, map[string]string{"keybridge/secret": "own"}
	defaults := map[string]string{"keybridge/secret": "common", "keybridge/mtu": "1300"}
	tests := []struct {
		name                 string
		cache, api, defaults map[string]string
		allowed              bool
		want                 string
	}{
		{"cached", tunnel, nil, nil, true, "keybridge/secret:own"},
		{"missing from the cache", nil, tunnel, nil, true, "keybridge/secret:own"},
		{"stale in the cache", none, tunnel, nil, true, "keybridge/secret:own"},
		{"stale, and the API fails", none, nil, nil, false, "cannot tell"},
		{"mistyped on the account", none, map[string]string{"keybridge/secert": "own"}, nil, false, "did you mean"},
		{"the account before the default", tunnel, nil, defaults, true, "keybridge/mtu:1300 keybridge/secret:own"},
		{"the default", none, none, defaults, true, "keybridge/secret:common"},
		{"nothing without a secret", none, none, map[string]string{"keybridge/mtu": "1300"}, true, "[]"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			a := webhook.Admitter{
				Policy:   func() (*config.Config, error) { return config.ParsePolicy([]byte("{}")) },
				Defaults: tt.defaults, Cache: account{annotations: tt.cache}, API: account{annotations: tt.api},
			}
			response := a.Handle(t.Context(), admission.Request{AdmissionRequest: admissionv1.AdmissionRequest{
				Operation: admissionv1.Create, Namespace: "team", Object: runtime.RawExtension{Raw: []byte(`{"spec":{"containers":[{}]}}`)},
			}})
			assert.Equal(t, tt.allowed, response.Allowed)
			assert.Contains(t, fmt.Sprint(response.Result, response.Patches), tt.want)
		})
	}
}
