package kubernetes

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

type connection struct {
	*http.Client
	host  string
	token secret.Value
}

// entry is an item of any of a kubeconfig's three lists.
type entry struct {
	Name    string
	Context struct{ Cluster, User string }
	Cluster struct {
		Server     string
		ServerName string `json:"tls-server-name"`
		CAFile     string `json:"certificate-authority"`
		CA         []byte `json:"certificate-authority-data"`
	}
	User struct {
		Token, TokenFile string
		CertFile         string `json:"client-certificate"`
		Cert             []byte `json:"client-certificate-data"`
		KeyFile          string `json:"client-key"`
		Key              []byte `json:"client-key-data"`
		Exec             json.RawMessage
	}
}

func named(entries []entry, name string) entry {
	if i := slices.IndexFunc(entries, func(e entry) bool { return e.Name == name }); i >= 0 {
		return entries[i]
	}
	return entry{}
}

// connect reads the current context of a kubeconfig. Nothing else counts: not KUBECONFIG, and
// not the pod that the agent may run in.
func connect(path string, kept *remote.Client) (*connection, error) {
	var file struct {
		CurrentContext            string `json:"current-context"`
		Contexts, Clusters, Users []entry
	}
	// A parser's error may quote the line with the token.
	data, err := os.ReadFile(path)
	if err != nil || yaml.Unmarshal(data, &file) != nil {
		return nil, fault.New(fault.BadConfig, "orchestrator.kubeconfig: %q is missing or no kubeconfig: is keybridgectl install running?",
			path)
	}
	current := named(file.Contexts, file.CurrentContext).Context
	cluster := named(file.Clusters, current.Cluster).Cluster
	user := named(file.Users, current.User).User
	if !strings.HasPrefix(cluster.Server, "https://") || len(user.Exec) > len("null") {
		return nil, fault.New(fault.BadConfig,
			"orchestrator.kubeconfig: its current context must have an https server, and a token or a certificate; "+
				"keybridge runs no credential helper")
	}
	resolve := func(name string) string {
		if name == "" || filepath.IsAbs(name) {
			return name
		}
		return filepath.Join(filepath.Dir(path), name)
	}
	client, err := kept.For(remote.TLS{
		ServerName: cluster.ServerName, CA: remote.PEM{Data: cluster.CA, File: resolve(cluster.CAFile)},
		Cert: remote.PEM{Data: user.Cert, File: resolve(user.CertFile)}, Key: remote.PEM{Data: user.Key, File: resolve(user.KeyFile)},
	})
	c := &connection{client, strings.TrimSuffix(cluster.Server, "/"), secret.NewValue(strings.TrimSpace(user.Token))}
	if err == nil && user.TokenFile != "" {
		c.token, err = remote.ReadCredential("tokenFile", resolve(user.TokenFile))
	}
	return c, fault.Each(fault.BadConfig, "orchestrator.kubeconfig: ", err)
}
