// Package kubernetes has the API server vouch for a pod.
//
// It makes its requests by hand. Even client-go's smallest client adds about 2 ms to each
// start of the plugin and of its worker, also on nodes without Kubernetes.
package kubernetes

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"path/filepath"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// DefaultKubeconfig is where keybridgectl install writes the node's credential.
const DefaultKubeconfig = "/etc/keybridge/kubeconfig"

// ErrNotFound marks the API server's own word that an object does not exist.
var ErrNotFound = errors.New("unknown to the API server")

// Cluster is the API server, as this node sees it.
type Cluster struct {
	kubeconfig, nodeName string
	// connect reads the credential anew, since it is renewed while an agent runs.
	connect func() (*connection, error)
	// pod is what Annotations has verified, so that Identify need not ask for it again.
	pod *pod
}

// New reads the orchestrator's configuration.
func New(o *strictjson.Object) *Cluster {
	c := &Cluster{kubeconfig: o.Path("kubeconfig", DefaultKubeconfig), nodeName: o.String("nodeName", identity.Hostname())}
	client := new(remote.Client)
	c.connect = func() (*connection, error) { return connect(c.kubeconfig, client) }
	return c
}

// InPod returns the API server as a pod sees it, through the folder with its service account's token.
func InPod(server, accountDir string) *Cluster {
	client := new(remote.Client)
	return &Cluster{connect: func() (*connection, error) {
		c, clientErr := client.For(remote.TLS{CA: remote.PEM{File: filepath.Join(accountDir, "ca.crt")}})
		// The kubelet renews it.
		token, err := remote.ReadCredential("the service account's token", filepath.Join(accountDir, "token"))
		return &connection{c, server, token}, cmp.Or(clientErr, err)
	}}
}

// Get reads one object. cure says how to grant the right to it.
func (c *Cluster) Get(ctx context.Context, path, cure string, out any) error {
	return c.Send(ctx, http.MethodGet, path, cure, nil, out)
}

// Send makes one request. object and out may be nil, and a patch is a strategic merge patch.
func (c *Cluster) Send(ctx context.Context, method, path, cure string, object, out any) error {
	header := http.Header{"Content-Type": {"application/json"}}
	if method == http.MethodPatch {
		header.Set("Content-Type", "application/strategic-merge-patch+json")
	}
	return c.do(ctx, remote.Request{Method: method, URL: path, Header: header, Object: object}, cure, func(d *json.Decoder) error {
		if out == nil {
			return nil
		}
		return d.Decode(out)
	})
}

// Stream gets objects without their content, as that kind of meta.k8s.io, and has read decode them as they come.
func (c *Cluster) Stream(ctx context.Context, path, kind, cure string, read func(*json.Decoder) error) error {
	header := http.Header{"Accept": {"application/json;g=meta.k8s.io;v=v1;as=" + kind}}
	return c.do(ctx, remote.Request{Method: http.MethodGet, URL: path, Header: header}, cure, read)
}

// do completes a request whose URL is only a path.
func (c *Cluster) do(ctx context.Context, r remote.Request, cure string, read func(*json.Decoder) error) error {
	conn, err := c.connect()
	if err != nil {
		return err
	}
	r.Server = "the API server at " + conn.host
	r.URL = conn.host + r.URL
	if token := conn.token.Reveal(); token != "" {
		r.Header.Set("Authorization", "Bearer "+token)
	}
	reply, err := remote.Send(ctx, conn.Client, r)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode >= http.StatusMultipleChoices {
		return refusal(r.Server, reply, cure, conn.token)
	}
	if err := read(json.NewDecoder(reply.Body)); err != nil {
		return remote.Failure(r.Server, err)
	}
	return nil
}

func refusal(server string, reply *http.Response, cure string, token secret.Value) error {
	var status struct {
		Message, Reason string
		Details         struct{ Name string }
	}
	_ = json.NewDecoder(reply.Body).Decode(&status) // A proxy's page has no status.
	if status.Reason == "NotFound" && status.Details.Name != "" {
		return ErrNotFound
	}
	if reply.StatusCode == http.StatusUnauthorized {
		cure = "the node's token has expired or been revoked; keybridgectl install renews it"
	}
	return remote.Refusal(server, reply.StatusCode, cmp.Or(status.Message, reply.Status), cure, token)
}

// Probe checks that the credential may read pods.
func (c *Cluster) Probe(ctx context.Context) error {
	err := c.Get(ctx, "/api/v1/namespaces/default/pods/keybridge-probe", readPodsCure, new(pod))
	if !errors.Is(err, ErrNotFound) {
		return err
	}
	return nil
}

// PodToken returns a token of the pod's service account that is good only for audience, only
// while that very pod exists, and for the shortest time that the API allows.
func (c *Cluster) PodToken(ctx context.Context, id identity.Identity, audience string) (secret.Value, error) {
	if id.Workload == "" || id.PodUID == "" {
		return secret.Value{}, fault.New(fault.Denied, "this workload has no service account to log in to Vault with")
	}
	request := map[string]any{"spec": map[string]any{
		"audiences": []string{audience}, "expirationSeconds": 600,
		"boundObjectRef": map[string]string{"apiVersion": "v1", "kind": "Pod", "name": id.Pod, "uid": id.PodUID},
	}}
	var granted struct{ Status struct{ Token string } }
	err := c.Send(ctx, http.MethodPost, "/api/v1/namespaces/"+id.Namespace+"/serviceaccounts/"+id.Workload+"/token",
		"bind the ClusterRole keybridge-token-requester in the pod's namespace", request, &granted)
	if errors.Is(err, ErrNotFound) {
		err = fault.New(fault.Denied, "the pod or its service account no longer exists")
	}
	return secret.NewValue(granted.Status.Token), err
}
