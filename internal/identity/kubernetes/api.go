// Package kubernetes has the API server vouch for a pod.
//
// It reads the few fields that it needs by hand. The typed clientset would add about 9 ms of
// start-up to every call of the plugin, also for pods that want no tunnel.
package kubernetes

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/identity"
	"github.com/keybridge-cni/keybridge/internal/remote"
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
	connect              func() (*connection, error)
	// pod spares a call the second look-up, after the one for annotations.
	pod *pod
}

type connection struct {
	*http.Client
	host  string
	token secret.Value
}

// New reads the orchestrator's configuration.
func New(o *strictjson.Object) *Cluster {
	hostname, _ := os.Hostname()
	c := &Cluster{kubeconfig: o.Path("kubeconfig", DefaultKubeconfig), nodeName: o.String("nodeName", strings.ToLower(hostname))}
	c.connect = sync.OnceValues(c.load)
	return c
}

func (c *Cluster) load() (*connection, error) {
	// Only this file counts: not KUBECONFIG, and not the pod that the agent may run in.
	file, err := clientcmd.LoadFromFile(c.kubeconfig)
	if err != nil {
		// A parser's error may quote the line with the token.
		return nil, fault.New(fault.BadConfig, "orchestrator.kubeconfig: %q is missing or no kubeconfig: is keybridgectl install running?", c.kubeconfig)
	}
	var config *rest.Config
	if err = clientcmd.ResolveLocalPaths(file); err == nil {
		config, err = clientcmd.NewDefaultClientConfig(*file, nil).ClientConfig()
	}
	if err != nil {
		return nil, fault.New(fault.BadConfig, "orchestrator.kubeconfig: %w", err)
	} else if config.ExecProvider != nil || config.AuthProvider != nil || !strings.HasPrefix(config.Host, "https://") {
		return nil, fault.New(fault.BadConfig, "orchestrator.kubeconfig must name an https server, and a token or a certificate: keybridge runs no credential helper")
	}
	if config.Proxy == nil {
		config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	}
	transport, err := rest.TransportFor(config)
	if err != nil {
		return nil, fault.New(fault.BadConfig, "orchestrator.kubeconfig: %w", err)
	}
	return &connection{remote.NewClient(transport), strings.TrimSuffix(config.Host, "/"), secret.NewValue(strings.TrimSpace(config.BearerToken))}, nil
}

// Get reads one object. cure says how to grant the right to it.
func (c *Cluster) Get(ctx context.Context, path, cure string, out any) error {
	return c.request(ctx, http.MethodGet, path, cure, nil, out)
}

func (c *Cluster) request(ctx context.Context, method, path, cure string, body []byte, out any) error {
	conn, err := c.connect()
	if err != nil {
		return err
	}
	server := "the API server at " + conn.host
	req, err := http.NewRequestWithContext(ctx, method, conn.host+path, bytes.NewReader(body))
	if err != nil {
		return fault.New(fault.BadConfig, "orchestrator.kubeconfig: the server's address is not a URL")
	}
	req.Header.Set("Content-Type", "application/json")
	reply, err := conn.Do(req)
	if err != nil {
		return remote.Failure(server, err)
	}
	defer reply.Body.Close()
	if reply.StatusCode < http.StatusMultipleChoices {
		if err := json.NewDecoder(reply.Body).Decode(out); err != nil {
			return remote.Failure(server, err)
		}
		return nil
	}
	var status struct {
		Message, Reason string
		Details         struct{ Name string }
	}
	_ = json.NewDecoder(reply.Body).Decode(&status) // A proxy's page has no status.
	if status.Reason == "NotFound" && status.Details.Name != "" {
		return ErrNotFound
	} else if reply.StatusCode == http.StatusUnauthorized {
		cure = "the node's token has expired or been revoked; keybridgectl install renews it"
	}
	return remote.Refusal(server, reply.StatusCode, cmp.Or(status.Message, reply.Status), cure, conn.token)
}

// Probe checks that the credential may read pods.
func (c *Cluster) Probe(ctx context.Context) error {
	if err := c.Get(ctx, "/api/v1/namespaces/default/pods/keybridge-probe", readPodsCure, new(pod)); !errors.Is(err, ErrNotFound) {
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
	body, _ := json.Marshal(map[string]any{"spec": map[string]any{
		"audiences": []string{audience}, "expirationSeconds": 600,
		"boundObjectRef": map[string]string{"apiVersion": "v1", "kind": "Pod", "name": id.Pod, "uid": id.PodUID},
	}})
	var granted struct{ Status struct{ Token string } }
	err := c.request(ctx, http.MethodPost, "/api/v1/namespaces/"+id.Namespace+"/serviceaccounts/"+id.Workload+"/token",
		"bind the ClusterRole keybridge-token-requester in the pod's namespace", body, &granted)
	if errors.Is(err, ErrNotFound) {
		err = fault.New(fault.Denied, "the pod or its service account no longer exists")
	}
	return secret.NewValue(granted.Status.Token), err
}
