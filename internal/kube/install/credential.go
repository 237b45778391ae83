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

// token returns the plugin's token. The pod's own token would end with the pod, and a failed rollout starts no other pod.
func (i *Installer) token(ctx context.Context) (string, error) {
	if i.TokenAccount == "" {
		token, err := os.ReadFile(filepath.Join(i.ServiceAccountDir, "token"))
		return string(bytes.TrimSpace(token)), err
	}
	if time.Now().Before(i.renewAt) {
		return i.granted.Reveal(), i.tokenErr
	}
	token, expires, err := i.requestToken(ctx)
	i.tokenErr = err
	if err != nil {
		i.renewAt = time.Now().Add(5 * time.Second)
		return i.granted.Reveal(), err
	}
	i.granted = token
	i.renewAt = time.Now().Add(time.Until(expires) / 5)
	return token.Reveal(), nil
}

func (i *Installer) requestToken(ctx context.Context) (token secret.Value, expires time.Time, err error) {
	namespace, err := os.ReadFile(filepath.Join(i.ServiceAccountDir, "namespace"))
	if err != nil {
		return token, expires, err
	}
	var reply struct {
		Status struct {
			Token               string
			ExpirationTimestamp time.Time
		}
	}
	path := "/api/v1/namespaces/" + url.PathEscape(string(namespace)) + "/serviceaccounts/" + url.PathEscape(i.TokenAccount) + "/token"
	err = i.Send(ctx, http.MethodPost, path, kube.Object{"spec": kube.Object{"expirationSeconds": tokenLife.Seconds()}}, &reply)
	return secret.NewValue(reply.Status.Token), reply.Status.ExpirationTimestamp, err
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
