package webhook_test

import (
	"cmp"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	admissionv1 "k8s.io/api/admission/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/kube/webhook"
)

func TestRefusals(t *testing.T) {
	const secret, forced = `"keybridge/secret": "vpn"`, `{"defaults": {"secret": "vpn"}}`
	with := func(list, name, security string) string {
		return fmt.Sprintf(`%q: [{"name": %q, "securityContext": %s}]`, list, name, security)
	}
	const privileged, netAdmin = `{"privileged": true}`, `{"capabilities": {"add": ["NET_ADMIN"], "drop": ["ALL"]}}`
	for _, tt := range []struct{ name, policy, annotations, spec, refusal string }{
		{"privileged", "", secret, with("containers", "app", privileged), `container "app" is privileged`},
		{"NET_ADMIN", "", secret, with("containers", "app", netAdmin), "allowNetAdmin"},
		{"another spelling", "", secret, with("containers", "app", `{"capabilities": {"add": ["cap_net_admin"]}}`), "adds NET_ADMIN"},
		{"ALL", "", secret, with("containers", "app", `{"capabilities": {"add": ["all"]}}`), "adds ALL"},
		{"an init container", "", secret, with("initContainers", "setup", netAdmin), `container "setup"`},
		{"a forced tunnel", forced, "", with("containers", "app", privileged), "allowNetAdmin"},
		{"an allowed name", "", secret, with("initContainers", "istio-init", netAdmin), ""},
		{"an allowed pattern", "", secret, with("initContainers", "linkerd-init", privileged), ""},
		{"beside an allowed one", "", secret, with("initContainers", "istio-init", netAdmin) + "," + with("containers", "app", netAdmin), `"app"`},
		{"only a part of the name is allowed", "", secret, with("containers", "istio-init-2", netAdmin), "allowNetAdmin"},
		{"not privileged", "", secret, with("containers", "app", `{"privileged": false}`), ""},
		{"privileged without a tunnel", "", "", with("containers", "app", privileged), ""},

		{"a setting without a secret", "", `"keybridge/wait": "5s"`, "", "secret"},
		{"the readiness gate without a secret", "", `"keybridge/readiness": "true"`, "", "has no secret"},
		{"a setting under a forced tunnel", forced, `"keybridge/wait": "5s"`, "", ""},
		{"a dot for the slash", "", `"keybridge.secret": "vpn"`, "", "did you mean keybridge/secret?"},
		{"a letter left out", "", `"keybrige/secret": "vpn"`, "", "did you mean keybridge/secret?"},
		{"another program's key", "", `"keybridge.example.com/owner": "me"`, "", ""},
	} {
		t.Run(tt.name, func(t *testing.T) {
			// Neither the operator's settings nor the account's get a pod without a tunnel refused.
			ofAccount := account{annotations: map[string]string{"keybridge/order": "random"}}
			a := webhook.Admitter{
				Policy:   func() (*config.Config, error) { return config.ParsePolicy([]byte(cmp.Or(tt.policy, "{}"))) },
				Defaults: map[string]string{"keybridge/mtu": "1300"}, Cache: ofAccount, API: ofAccount,
				AllowNetAdmin: []string{"istio-init", "linkerd-*", "["},
			}
			pod := fmt.Appendf(nil, `{"metadata": {"annotations": {%s}}, "spec": {%s}}`, tt.annotations, tt.spec)
			response := a.Handle(t.Context(), admission.Request{AdmissionRequest: admissionv1.AdmissionRequest{
				Operation: admissionv1.Create, Namespace: "team", Object: runtime.RawExtension{Raw: pod},
			}})
			assert.Equal(t, tt.refusal == "", response.Allowed, response.Result)
			if !response.Allowed {
				assert.Contains(t, response.Result.Message, tt.refusal)
			}
		})
	}
}
