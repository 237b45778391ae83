package vault

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

const (
	// revokeTimeout is granted even after the deadline, since a token would otherwise live for days.
	revokeTimeout = 500 * time.Millisecond
	// refusalLasts is how long a refused AppRole is not tried again. Five refusals within a quarter
	// of an hour lock it, on every node that shares it.
	refusalLasts = 5 * time.Minute
	// A token that is refused within tokenIsNew has not expired, so its policy is the cause.
	tokenIsNew = 5 * time.Second
)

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
		l.roleIDFile = o.Path("roleIDFile", "")
		l.secretIDFile = o.Path("secretIDFile", "")
	case "jwt":
		o.Require("role", "jwtFile")
		l.role = o.String("role", "")
		l.jwtFile = o.Path("jwtFile", "")
	case asPod:
		o.Require("role", "audience")
		l.role = o.String("role", "")
		l.audience = o.String("audience", "")
	default:
		return l
	}
	if l.method != "token" {
		l.mount = readName(o, "mount", l.method)
	}
	o.RefuseUnknown()
	return l
}

// A session keeps one token, and logs in again when that has expired or the credential's files have changed.
type session struct {
	login
	users    int
	podToken secret.Value
	client   remote.Client

	// loggingIn guards last, and can be waited for within a deadline.
	loggingIn *semaphore.Weighted
	last      *grant
}

// A grant is what Vault has said to one credential.
type grant struct {
	credential map[string]secret.Value
	at         time.Time
	token      secret.Value
	refusal    error
	// revocable is set for a token that this session has made.
	revocable bool
}

func newSession(l login) *session { return &session{login: l, loggingIn: semaphore.NewWeighted(1)} }

// sessions holds those that stores share. sessionsMu also guards their users, and the session of each [Store].
var (
	sessionsMu sync.Mutex
	sessions   = map[login]*session{}
)

// revoke ends a token that this session has made. g may be nil.
func (s *session) revoke(ctx context.Context, g *grant) {
	if g == nil || !g.revocable {
		return
	}
	deadline, _ := ctx.Deadline()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), max(time.Until(deadline), revokeTimeout))
	defer cancel()
	_, _ = s.send(ctx, g, http.MethodPut, "auth/token/revoke-self", nil) // At worst it lives out its TTL.
}

// credential reads the files of a login, by the names that Vault has for their content.
func (s *session) credential() (map[string]secret.Value, error) {
	var problems []error
	read := func(key, path string) secret.Value {
		value, err := remote.ReadCredential("store.auth."+key, path)
		problems = append(problems, err)
		return value
	}
	var credential map[string]secret.Value
	switch s.method {
	case "token":
		credential = map[string]secret.Value{"token": read("tokenFile", s.tokenFile)}
	case "approle":
		credential = map[string]secret.Value{"role_id": read("roleIDFile", s.roleIDFile), "secret_id": read("secretIDFile", s.secretIDFile)}
	case "jwt":
		credential = map[string]secret.Value{"jwt": read("jwtFile", s.jwtFile)}
	case asPod:
		credential = map[string]secret.Value{"jwt": s.podToken}
	}
	return credential, errors.Join(problems...)
}

// grant returns the token to use. spent, unless it is nil, is one that Vault no longer takes.
func (s *session) grant(ctx context.Context, spent *grant) (*grant, error) {
	credential, err := s.credential()
	if err != nil || s.method == "token" || s.method == "" {
		return &grant{credential: credential, token: credential["token"], at: time.Now()}, err
	}
	if err := s.loggingIn.Acquire(ctx, 1); err != nil {
		return nil, remote.Failure(s.server(), err)
	}
	defer s.loggingIn.Release(1)
	if s.last != spent && s.last.isFor(credential) {
		return s.last, s.last.refusal
	}
	g, err := s.logIn(ctx, credential)
	if err != nil {
		return nil, err
	}
	s.revoke(ctx, s.last)
	s.last = g
	return g, g.refusal
}

// isFor reports whether the grant, which may be nil, still stands for a credential.
func (g *grant) isFor(credential map[string]secret.Value) bool {
	if g == nil || g.refusal != nil && time.Since(g.at) > refusalLasts {
		return false
	}
	return maps.EqualFunc(g.credential, credential, func(a, b secret.Value) bool { return a.Reveal() == b.Reveal() })
}

// logIn puts a refusal that is to be remembered into the grant, and returns every other failure.
func (s *session) logIn(ctx context.Context, credential map[string]secret.Value) (*grant, error) {
	request := map[string]string{}
	for name, value := range credential {
		request[name] = value.Reveal()
	}
	if s.role != "" {
		request["role"] = s.role
	}
	g := &grant{credential: credential, at: time.Now()}
	granted, err := s.send(ctx, g, http.MethodPut, "auth/"+s.mount+"/login", request)
	switch {
	case err != nil:
		return nil, err
	case granted.status >= http.StatusMultipleChoices:
		refusal := loginError{s.refusal(g, granted, "the login was refused: renew the credential, or correct store.auth")}
		if !s.risksLockout(granted.status) {
			return nil, refusal
		}
		g.refusal = refusal
	case granted.Auth.Token == "":
		return nil, loginError{fault.New(fault.Denied, "the login at auth/%s gave no token: correct store.auth.mount", s.mount)}
	default:
		g.token = secret.NewValue(granted.Auth.Token)
		g.revocable = !granted.cached && granted.Auth.Accessor != "" // A batch token has none, and is stored nowhere.
	}
	return g, nil
}

// risksLockout reports whether a login's status says that the credential is wrong (400) or its role is locked (403).
// Vault locks out only AppRoles. The other methods give these statuses for passing faults too: jwt while Vault cannot
// fetch the issuer's keys, and kubernetes while it cannot reach the API server.
func (l login) risksLockout(status int) bool {
	return l.method == "approle" && (status == http.StatusBadRequest || status == http.StatusForbidden)
}

// A loginError distinguishes a refused login from a refused read.
type loginError struct{ error }

func (e loginError) Unwrap() error { return e.error }

// read returns a reply for a 200 or a 404, and an error for all else.
func (s *session) read(ctx context.Context, path string) (*reply, error) {
	var spent *grant
	for {
		g, err := s.grant(ctx, spent)
		if err != nil {
			return nil, err
		}
		isOld := time.Since(g.at) > tokenIsNew
		r, err := s.send(ctx, g, http.MethodGet, path, nil)
		switch {
		case err != nil || r.status == http.StatusOK || r.status == http.StatusNotFound:
			return r, err
		case r.status != http.StatusForbidden || !isOld || spent != nil:
			return nil, s.refusal(g, r, fmt.Sprintf("the token must be valid, and its policy must allow read on %q", path))
		}
		spent = g
	}
}

func (s *session) server() string { return "Vault at " + s.endpoint.Address }

func (s *session) send(ctx context.Context, g *grant, method, path string, object any) (*reply, error) {
	client, err := s.client.For(s.endpoint.TLS())
	if err != nil {
		return nil, err
	}
	// A Vault Proxy can be set to demand X-Vault-Request.
	header := http.Header{"X-Vault-Token": {g.token.Reveal()}, "X-Vault-Namespace": {s.namespace}, "X-Vault-Request": {"true"}}
	target := url.URL{Path: "/v1/" + path}
	raw, err := remote.Send(ctx, client, remote.Request{
		Server: s.server(), Method: method, URL: s.endpoint.Address + target.RequestURI(), Header: header, Object: object,
	})
	if err != nil {
		return nil, err
	}
	defer raw.Body.Close()
	body, _ := io.ReadAll(raw.Body) // The client has read it whole.
	// A caching proxy says so in this header. It hands one token to every equal login, and renews it itself.
	r := &reply{status: raw.StatusCode, cached: raw.Header.Get("X-Cache") != ""}
	err = json.Unmarshal(body, r)
	if err != nil && (r.status == http.StatusOK || r.status == http.StatusNotFound) {
		return nil, remote.Failure(s.server(), err)
	}
	if err != nil {
		r.Errors = []string{string(body)} // It is a proxy's page.
	}
	return r, nil
}

func (s *session) refusal(g *grant, r *reply, cure string) error {
	secrets := slices.AppendSeq([]secret.Value{g.token}, maps.Values(g.credential))
	return remote.Refusal(s.server(), r.status, strings.Join(r.Errors, ", "), cure, secrets...)
}
