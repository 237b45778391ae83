// Package kube holds what keybridge's parts in a Kubernetes cluster share.
package kube

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
)

const (
	// GuardContainer is the init container that the webhook puts first.
	GuardContainer = "keybridge-guard"
	// ReadinessGate is the pod condition that follows a tunnel.
	ReadinessGate = "keybridge/tunnel"
	// StartupTaint keeps pods off a new node until keybridge is in its chain.
	StartupTaint = "keybridge/not-ready"
	// AutoscalerTaint does the same, under a name that does not make the cluster autoscaler give up on the node's group.
	AutoscalerTaint = "startup-taint.cluster-autoscaler.kubernetes.io/keybridge"

	cure    = "apply keybridge's manifests again, with the ClusterRole keybridge-agent"
	timeout = 10 * time.Second
)

// Object is JSON on its way to the API server.
type Object = map[string]any

// API is the API server as the DaemonSet's pod on one node sees it.
type API struct {
	Cluster  *kubernetes.Cluster
	NodeName string
}

// Send makes one request, as [kubernetes.Cluster.Send] does, within a deadline.
func (a API) Send(ctx context.Context, method, path string, object, out any) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return a.Cluster.Send(ctx, method, path, cure, object, out)
}

// PodRef names one pod for good.
type PodRef struct {
	Namespace, Name, UID string
}

// Path is the pod's in the API.
func (p PodRef) Path() string {
	return "/api/v1/namespaces/" + url.PathEscape(p.Namespace) + "/pods/" + url.PathEscape(p.Name)
}

// Event is what kubectl describe shows below a pod.
type Event struct {
	Warning         bool
	Reason, Message string
}

// Post writes an Event on a pod.
func (a API) Post(ctx context.Context, pod PodRef, e Event) error {
	at := time.Now()
	now := at.UTC().Format(time.RFC3339)
	kind := "Normal"
	// The timestamps have whole seconds, and kubectl lists the Events of one second by name.
	name := fmt.Sprintf("%s.%x", strings.TrimRight(fmt.Sprintf("%.200s", pod.Name), ".-"), at.UnixNano())
	if e.Warning {
		kind = "Warning"
	}
	return a.Send(ctx, http.MethodPost, "/api/v1/namespaces/"+url.PathEscape(pod.Namespace)+"/events", Object{
		"metadata":       Object{"name": name},
		"involvedObject": Object{"apiVersion": "v1", "kind": "Pod", "namespace": pod.Namespace, "name": pod.Name, "uid": pod.UID},
		"type":           kind, "reason": e.Reason, "message": fault.Printable(e.Message),
		"source": Object{"component": "keybridge", "host": a.NodeName}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
	}, nil)
}
