// Package webhook admits pods: it resolves their keybridge annotations, refuses what the plugin
// would refuse or could not protect, and adds the guard.
package webhook

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
	"github.com/keybridge-cni/keybridge/internal/settings"
)

// cacheGrace is how long a service account may take to reach the cache.
const cacheGrace = 500 * time.Millisecond

const secretAnnotation = settings.AnnotationPrefix + string(settings.Secret)

// Admitter handles the admission of pods.
type Admitter struct {
	// Policy returns the nodes' pinned configuration. Beside an error it returns the last that was good, if there was one.
	Policy func() (*config.Config, error)
	// Defaults are annotations for pods and service accounts that do not give them.
	Defaults map[string]string
	// RuntimeClasses are those that use the namespace's own network stack.
	RuntimeClasses []string
	// AllowNetAdmin has patterns for the names of containers that may be privileged or have NET_ADMIN in a tunnelled pod.
	AllowNetAdmin []string
	GuardImage    string
	// GuardPullSecrets are added to each pod that gets the guard.
	GuardPullSecrets []string
	// Cache and API both read service accounts.
	Cache, API client.Reader
}

// Handle answers one request.
func (a *Admitter) Handle(ctx context.Context, req admission.Request) admission.Response {
	var pod, old corev1.Pod
	if err := json.Unmarshal(req.Object.Raw, &pod); err != nil {
		return admission.Errored(http.StatusBadRequest, err)
	}
	if req.Operation != admissionv1.Update {
		pod.Namespace = req.Namespace
		return a.admitNew(ctx, &pod)
	}
	if err := json.Unmarshal(req.OldObject.Raw, &old); err != nil {
		return admission.Errored(http.StatusBadRequest, err)
	}
	if req.SubResource == "ephemeralcontainers" {
		return a.protectEphemeral(&old, &pod)
	}
	if !maps.Equal(own(old.Annotations), own(pod.Annotations)) {
		return admission.Denied("keybridge/ annotations take effect when a pod starts, and cannot be changed: recreate the pod")
	}
	return admission.Allowed("")
}

func (a *Admitter) admitNew(ctx context.Context, pod *corev1.Pod) admission.Response {
	c, policyErr := a.Policy()
	if c == nil {
		return admission.Denied("keybridge's policy is broken: " + fault.Message(policyErr))
	}
	changed := pod.DeepCopy()
	isTunnelled, err := a.resolve(ctx, c, changed)
	if err != nil {
		return admission.Denied(fault.Message(err))
	}
	if !isTunnelled {
		return admission.Allowed("")
	}
	response := a.protect(pod, changed)
	if policyErr != nil {
		return response.WithWarnings("keybridge's policy is broken, so the one before it still counts: " + fault.Message(policyErr))
	}
	return response
}

// own picks keybridge's annotations.
func own(annotations map[string]string) map[string]string {
	picked := map[string]string{}
	for key, value := range annotations {
		if settings.IsAnnotation(key) {
			picked[key] = value
		}
	}
	return picked
}

// resolve writes the resolved annotations on the pod, and decides as the plugin will.
func (a *Admitter) resolve(ctx context.Context, c *config.Config, pod *corev1.Pod) (isTunnelled bool, err error) {
	id := identity.Identity{Namespace: pod.Namespace, Workload: cmp.Or(pod.Spec.ServiceAccountName, "default")}
	id.Node = cmp.Or(pod.Spec.NodeName, "node") // Most pods are yet to be scheduled. The plugin checks the real name.
	for _, owner := range pod.OwnerReferences {
		id.Index = cmp.Or(id.Index, kubernetes.Index(pod.Name, pod.Annotations, owner.Kind, owner.Name))
	}
	inherited := map[string]string{}
	// A static pod's mirror has no service account, and the kubelet never sees a change to it.
	if !isMirror(pod) {
		ofAccount, err := a.accountAnnotations(ctx, client.ObjectKey{Namespace: id.Namespace, Name: id.Workload})
		if err != nil {
			return false, fmt.Errorf("service account %s: %s", id.Workload, fault.Message(err))
		}
		maps.Copy(inherited, a.Defaults)
		maps.Copy(inherited, ofAccount)
	}
	maps.Copy(inherited, pod.Annotations)

	_, hasSecret := inherited[secretAnnotation]
	if !hasSecret && !c.ForcesSecret() {
		// It inherits nothing, so the settings of its account and of the operator cannot get it refused.
		return false, checkPlain(c, pod.Annotations)
	}
	w, err := resolve.MergeSettings(&c.Policy, nil, inherited)
	if err := errors.Join(err, checkSwitches(inherited)); err != nil {
		return false, err
	}
	pod.Annotations = inherited
	return true, errors.Join(w.Locate(id), a.checkRuntime(pod))
}

// switches are the annotations that only the webhook reads.
var switches = []string{settings.GuardAnnotation, settings.ReadinessAnnotation}

func checkSwitches(annotations map[string]string) (err error) {
	for _, key := range switches {
		if value, given := annotations[key]; given && value != "true" && value != "false" {
			err = errors.Join(err, fmt.Errorf(`annotation %s: must be "true" or "false"`, key))
		}
	}
	return err
}

// checkPlain refuses a pod without a secret whose annotations show that it expects a tunnel.
func checkPlain(c *config.Config, annotations map[string]string) error {
	_, err := resolve.MergeSettings(&c.Policy, nil, annotations)
	for _, key := range switches {
		if annotations[key] == "true" {
			err = errors.Join(err, fmt.Errorf("annotation %s is for a tunnel, but the pod has no secret and would run in clear: "+
				"add %s, or remove the annotation", key, secretAnnotation))
		}
	}
	return errors.Join(err, checkSwitches(annotations))
}

func isMirror(pod *corev1.Pod) bool {
	_, is := pod.Annotations[corev1.MirrorPodAnnotationKey]
	return is
}

// accountAnnotations trusts the cache only when it gives a tunnel. A cached account without a secret
// may be out of date, so it is read again from the API server.
func (a *Admitter) accountAnnotations(ctx context.Context, key client.ObjectKey) (map[string]string, error) {
	account := NewServiceAccount()
	err := wait.PollUntilContextTimeout(ctx, cacheGrace/10, cacheGrace, true, func(ctx context.Context) (bool, error) {
		return a.Cache.Get(ctx, key, account) == nil, nil
	})
	if err != nil || account.Annotations[secretAnnotation] == "" {
		account = NewServiceAccount()
		if err := a.API.Get(ctx, key, account); err != nil {
			return nil, fmt.Errorf("cannot tell whether it wants a tunnel: %w", err)
		}
	}
	_, err = settings.AnnotationLayer(account.Annotations)
	return own(account.Annotations), err
}

// NewServiceAccount returns an object that reads no more of an account than its metadata.
func NewServiceAccount() *metav1.PartialObjectMetadata {
	return &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ServiceAccount"}}
}

func (a *Admitter) checkRuntime(pod *corev1.Pod) error {
	if pod.Spec.HostNetwork {
		return errors.New("no CNI plugin is called for a hostNetwork pod, so it would run in clear: " +
			"remove hostNetwork, or its keybridge secret")
	}
	if class := pod.Spec.RuntimeClassName; class != nil && !slices.Contains(a.RuntimeClasses, *class) {
		return fmt.Errorf("the runtime class %q may have a network stack of its own, which goes around the kill switch: "+
			"use another, or have the operator list it", *class)
	}
	return nil
}
