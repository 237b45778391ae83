package vault

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// revokeTimeout is granted even after the deadline, since a token would otherwise live for days.
const revokeTimeout = 500 * time.Millisecond

// asPod is the method by which each pod logs in for itself.
const asPod = "kubernetes"

// A login is a credential at a server. Stores with equal ones share a session.
type login struct {
	endpoint                 remote.Endpoint
	namespace                string
	method, mount            string
	role, audience           string
	tokenFile, jwtFile       string
	roleIDFile, secretIDFile string
}

func readLogin(o *strictjson.Object, endpoint remote.Endpoint, namespace string) login {
	l := login{endpoint: endpoint, namespace: namespace, method: o.OneOf("method", "token", "token", "approle", "jwt", asPod)}
	switch l.method {
	case "token":
		o.Require("tokenFile")
		l.tokenFile = o.Path("tokenFile", "")
	case "approle":
		o.Require("roleIDFile", "secretIDFile")
		l.roleIDFile, l.secretIDFile = o.Path("roleIDFile", ""), o.Path("secretIDFile", "")
	case "jwt":
		o.Require("role", "jwtFile")
		l.role, l.jwtFile = o.String("role", ""), o.Path("jwtFile", "")
	case asPod:
		o.Require("role", "audience")
		l.role, l.audience = o.String("role", ""), o.String("audience", "")
	default:
		return l
	}
	if l.method != "token" {
		l.mount = readName(o, "mount", l.method)
	}
	o.RefuseUnknown()
	return l
}

// A session logs in at most once. A refusal is remembered and not repeated, because five of
// them lock an AppRole on every node that shares it.
type session struct {
	login
	users    int
	podToken secret.Value

	once   sync.Once
	client *http.Client
	token  secret.Value
	err    error
	// revocable is set for a token that this session has made.
	revocable   bool
	credentials []secret.Value
}

var (
	sessionsMu sync.Mutex
	sessions   = map[login]*session{}
)

func acquire(l login) *session {
	sessionsMu.Lock()
	defer sessionsMu.Unlock()
	if sessions[l] == nil {
		sessions[l] = &session{login: l}
	}
	sessions[l].users++
	return sessions[l]
}

func (s *session) release(ctx context.Context) {
	sessionsMu.Lock()
	s.users--
	last := s.users == 0
	if last {
		delete(sessions, s.login)
	}
	sessionsMu.Unlock()
	if last {
		s.revoke(ctx)
	}
}

func (s *session) revoke(ctx context.Context) {
	if !s.revocable {
		return
	}
	deadline, _ := ctx.Deadline()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(time.Until(deadline), revokeTimeout))
	defer cancel()
	_, _ = s.send(ctx, http.MethodPut, "auth/token/revoke-self", nil) // At worst it lives out its TTL.
}

func (s *session) loggedIn() bool { return s.err == nil }

func (s *session) open(ctx context.Context) (err error) {
	if s.client, err = s.endpoint.Client(); err != nil {
		return err
	}
	var problems []error
	credential := func(key, path string) secret.Value {
		value, err := remote.ReadCredential("store.auth."+key, path)
		s.credentials, problems = append(s.credentials, value), append(problems, err)
		return value
	}
	var request map[string]string
	switch s.method {
	case "token":
		s.token = credential("tokenFile", s.tokenFile)
	case "approle":
		request = map[string]string{"role_id": credential("roleIDFile", s.roleIDFile).Reveal(), "secret_id": credential("secretIDFile", s.secretIDFile).Reveal()}
	case "jwt":
		request = map[string]string{"role": s.role, "jwt": credential("jwtFile", s.jwtFile).Reveal()}
	case asPod:
		request = map[string]string{"role": s.role, "jwt": s.podToken.Reveal()}
	}
	if err := errors.Join(problems...); err != nil || request == nil {
		return err
	}

	granted, err := s.send(ctx, http.MethodPut, "auth/"+s.mount+"/login", request)
	switch {
	case err != nil:
		return err
	case granted.status >= http.StatusMultipleChoices:
		return s.refusal(granted, "the login was refused: renew the credential, or correct store.auth")
	case granted.Auth.Token == "":
		return fault.New(fault.Denied, "the login at auth/%s gave no token: correct store.auth.mount", s.mount)
	}
	s.token = secret.NewValue(granted.Auth.Token)
	s.credentials = append(s.credentials, s.token)
	s.revocable = !granted.cached && granted.Auth.Accessor != "" // A batch token has none, and is stored nowhere.
	return nil
}

// read returns a reply for a 200 or a 404, and an error for all else.
func (s *session) read(ctx context.Context, path string) (*reply, error) {
	if s.once.Do(func() { s.err = s.open(ctx) }); s.err != nil {
		return nil, s.err
	}
	r, err := s.send(ctx, http.MethodGet, path, nil)
	if err == nil && r.status != http.StatusOK && r.status != http.StatusNotFound {
		return nil, s.refusal(r, fmt.Sprintf("the token must be valid, and its policy must allow read on %q", path))
	}
	return r, err
}

func (s *session) server() string { return "Vault at " + s.endpoint.Address }

func (s *session) send(ctx context.Context, method, path string, object map[string]string) (*reply, error) {
	// A Vault Proxy can be set to demand X-Vault-Request.
	header := http.Header{"X-Vault-Token": {s.token.Reveal()}, "X-Vault-Namespace": {s.namespace}, "X-Vault-Request": {"true"}}
	raw, err := s.endpoint.Send(ctx, s.client, method, url.URL{Path: "/v1/" + path}, header, object)
	if err != nil {
		return nil, remote.Failure(s.server(), err)
	}
	// A caching proxy says so in this header. It hands one token to every equal login, and renews it itself.
	r := &reply{status: raw.Status, cached: raw.Header.Get("X-Cache") != ""}
	if err := json.Unmarshal(raw.Body, r); err != nil && (r.status == http.StatusOK || r.status == http.StatusNotFound) {
		return nil, remote.Failure(s.server(), err)
	} else if err != nil {
		r.Errors = []string{string(raw.Body)} // It is a proxy's page.
	}
	return r, nil
}

func (s *session) refusal(r *reply, cure string) error {
	return remote.Refusal(s.server(), r.status, strings.Join(r.Errors, ", "), cure, s.credentials...)
}
