package webhook

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"

	"gomodules.xyz/jsonpatch/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/kube"
	"github.com/keybridge-cni/keybridge/internal/settings"
)

// protect returns the patch from pod to changed, with its containers confined and the guard in front.
func (a *Admitter) protect(pod, changed *corev1.Pod) admission.Response {
	var containers []*corev1.Container
	for _, list := range [][]corev1.Container{changed.Spec.InitContainers, changed.Spec.Containers} {
		for i := range list {
			containers = append(containers, &list[i])
		}
	}
	warnings, err := a.confine(containers)
	if err != nil {
		return admission.Denied(fault.Message(err))
	}
	gate := corev1.PodReadinessGate{ConditionType: kube.ReadinessGate}
	if changed.Annotations[settings.ReadinessAnnotation] == "true" && !slices.Contains(changed.Spec.ReadinessGates, gate) {
		changed.Spec.ReadinessGates = append(changed.Spec.ReadinessGates, gate)
	}
	guarded := changed.Annotations[settings.GuardAnnotation] != "false"
	// The API server refuses a static pod's mirror that names a Secret.
	if guarded && !isMirror(pod) {
		a.addPullSecrets(&changed.Spec)
	}
	response := patch(pod, changed)
	if guarded {
		response.Patches = append(response.Patches, a.placeGuard(&changed.Spec)...)
	}
	return response.WithWarnings(warnings...)
}

func (a *Admitter) addPullSecrets(pod *corev1.PodSpec) {
	for _, name := range a.GuardPullSecrets {
		secret := corev1.LocalObjectReference{Name: name}
		if !slices.Contains(pod.ImagePullSecrets, secret) {
			pod.ImagePullSecrets = append(pod.ImagePullSecrets, secret)
		}
	}
}

// protectEphemeral confines the containers that kubectl debug adds to a tunnelled pod.
func (a *Admitter) protectEphemeral(old, pod *corev1.Pod) admission.Response {
	var added []*corev1.Container
	changed := pod.DeepCopy()
	for i := range changed.Spec.EphemeralContainers {
		c := (*corev1.Container)(&changed.Spec.EphemeralContainers[i].EphemeralContainerCommon)
		// The API server refuses a change to one that is there already.
		if !slices.ContainsFunc(old.Spec.EphemeralContainers, func(known corev1.EphemeralContainer) bool { return known.Name == c.Name }) {
			added = append(added, c)
		}
	}
	warnings, err := a.confine(added)
	if err != nil {
		return admission.Denied(fault.Message(err))
	}
	return patch(pod, changed).WithWarnings(warnings...)
}

// patch sends both sides through this program's types, so fields of a newer API are left alone.
func patch(pod, changed *corev1.Pod) admission.Response {
	before, _ := json.Marshal(pod)
	after, _ := json.Marshal(changed)
	return admission.PatchResponseFromRaw(before, after)
}

// placeGuard also moves a guard back to the front, when another webhook has put something before it.
func (a *Admitter) placeGuard(pod *corev1.PodSpec) (patches []jsonpatch.Operation) {
	guard := a.guard(guardResources(pod.Containers))
	inits := pod.InitContainers
	i := slices.IndexFunc(inits, func(c corev1.Container) bool { return c.Name == kube.GuardContainer })
	switch {
	case len(inits) == 0:
		return []jsonpatch.Operation{jsonpatch.NewOperation("add", "/spec/initContainers", []corev1.Container{guard})}
	case i == 0 && runsAs(inits[0], guard):
		return nil
	case i >= 0:
		patches = append(patches, jsonpatch.NewOperation("remove", fmt.Sprint("/spec/initContainers/", i), nil))
	}
	return append(patches, jsonpatch.NewOperation("add", "/spec/initContainers/0", guard))
}

// runsAs is false for a container that has only taken the guard's name.
func runsAs(c, guard corev1.Container) bool {
	return c.Image == guard.Image && slices.Equal(c.Command, guard.Command) && len(c.Args) == 0 && c.RestartPolicy == nil
}

// guardResources are those of the container with the most memory. They pass every LimitRange and quota
// that the pod does, add nothing to what it asks for, and leave it in its class.
func guardResources(containers []corev1.Container) (r corev1.ResourceRequirements) {
	if len(containers) == 0 {
		return r
	}
	limit := func(c corev1.Container) int64 { return cmp.Or(c.Resources.Limits.Memory().Value(), math.MaxInt64) }
	largest := slices.MaxFunc(containers, func(a, b corev1.Container) int { return cmp.Compare(limit(a), limit(b)) })
	r.Limits = largest.Resources.Limits.DeepCopy()
	r.Requests = largest.Resources.Requests.DeepCopy()
	for _, list := range []corev1.ResourceList{r.Limits, r.Requests} {
		// It has no use for a device, or for huge pages.
		maps.DeleteFunc(list, func(name corev1.ResourceName, _ resource.Quantity) bool {
			return name != corev1.ResourceCPU && name != corev1.ResourceMemory && name != corev1.ResourceEphemeralStorage
		})
	}
	return r
}

// guard passes the restricted Pod Security level.
func (a *Admitter) guard(resources corev1.ResourceRequirements) corev1.Container {
	return corev1.Container{
		Name: kube.GuardContainer, Image: a.GuardImage, Command: []string{"/keybridgectl", "guard"},
		ImagePullPolicy: corev1.PullIfNotPresent, TerminationMessagePolicy: corev1.TerminationMessageFallbackToLogsOnError,
		Resources: resources,
		SecurityContext: &corev1.SecurityContext{
			RunAsNonRoot: new(true), RunAsUser: new(int64(65532)), AllowPrivilegeEscalation: new(false), ReadOnlyRootFilesystem: new(true),
			Capabilities:   &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
	}
}
