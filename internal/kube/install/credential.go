package install

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"time"

	"github.com/keybridge-cni/keybridge/internal/kube"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// tokenLife is what is asked for. The token is renewed after a fifth of what is granted.
const tokenLife = 7 * 24 * time.Hour

// token returns the plugin's. The pod's own would end with the pod, as it does in a rollout that fails.
func (i *Installer) token(ctx context.Context) (string, error) {
	if i.TokenAccount == "" {
		token, err := os.ReadFile(filepath.Join(i.ServiceAccountDir, "token"))
		return string(bytes.TrimSpace(token)), err
	}
	if time.Now().Before(i.renewAt) {
		return i.granted.Reveal(), i.tokenErr
	}
	var reply struct {
		Status struct {
			Token               string
			ExpirationTimestamp time.Time
		}
	}
	namespace, err := os.ReadFile(filepath.Join(i.ServiceAccountDir, "namespace"))
	if err == nil {
		path := fmt.Sprintf("/api/v1/namespaces/%s/serviceaccounts/%s/token",
			url.PathEscape(string(namespace)), url.PathEscape(i.TokenAccount))
		err = i.Send(ctx, http.MethodPost, path, kube.Object{"spec": kube.Object{"expirationSeconds": tokenLife.Seconds()}}, &reply)
	}
	i.tokenErr = err
	i.renewAt = time.Now().Add(5 * time.Second)
	if err == nil {
		i.granted = secret.NewValue(reply.Status.Token)
		i.renewAt = time.Now().Add(time.Until(reply.Status.ExpirationTimestamp) / 5)
	}
	return i.granted.Reveal(), err
}

// writeKubeconfig leaves the file as it is while there is no new token.
func (i *Installer) writeKubeconfig(ctx context.Context) error {
	token, tokenErr := i.token(ctx)
	ca, caErr := os.ReadFile(filepath.Join(i.ServiceAccountDir, "ca.crt"))
	if err := errors.Join(tokenErr, caErr); err != nil {
		return err
	}
	const layout = `apiVersion: v1
kind: Config
current-context: keybridge
contexts: [{name: keybridge, context: {cluster: keybridge, user: keybridge}}]
clusters: [{name: keybridge, cluster: {server: %q, certificate-authority-data: %q}}]
users: [{name: keybridge, user: {token: %q}}]
`
	return i.write(i.kubeconfig(), fmt.Appendf(nil, layout, i.Server, base64.StdEncoding.EncodeToString(ca), token), 0o600)
}
