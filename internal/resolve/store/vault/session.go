package vault

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/vault/api"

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
	client *api.Client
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
	_ = s.client.Auth().Token().RevokeSelfWithContext(ctx, "") // At worst it lives out its TTL.
}

func (s *session) loggedIn() bool { return s.err == nil }

// forgetEnvironment is needed because the client reads VAULT_ variables even when it is given
// a configuration, and fails on bad ones. They are the runtime's, and not meant for keybridge.
var forgetEnvironment = sync.OnceFunc(func() {
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "VAULT_") {
			_ = os.Unsetenv(name)
		}
	}
})

func (s *session) open(ctx context.Context) error {
	forgetEnvironment()
	client, err := s.endpoint.Client()
	if err != nil {
		return err
	}
	if s.client, err = api.NewClient(&api.Config{Address: s.endpoint.Address, HttpClient: client, DisableRedirects: true}); err != nil {
		return fault.New(fault.BadConfig, "store.address: %w", err)
	}
	s.client.SetNamespace(s.namespace)

	var problems []error
	credential := func(key, path string) string {
		value, err := remote.ReadCredential("store.auth."+key, path)
		s.credentials, problems = append(s.credentials, value), append(problems, err)
		return value.Reveal()
	}
	var request map[string]any
	switch s.method {
	case "token":
		s.client.SetToken(credential("tokenFile", s.tokenFile))
	case "approle":
		request = map[string]any{"role_id": credential("roleIDFile", s.roleIDFile), "secret_id": credential("secretIDFile", s.secretIDFile)}
	case "jwt":
		request = map[string]any{"role": s.role, "jwt": credential("jwtFile", s.jwtFile)}
	case asPod:
		request = map[string]any{"role": s.role, "jwt": s.podToken.Reveal()}
	}
	if err := errors.Join(problems...); err != nil || request == nil {
		return err
	}
	// A caching proxy says so in this header. It hands one token to every equal login, and renews it itself.
	cached := false
	login := s.client.WithResponseCallbacks(func(r *api.Response) { cached = r.Header.Get("X-Cache") != "" })
	granted, err := login.Logical().WriteWithContext(ctx, "auth/"+s.mount+"/login", request)
	if err != nil {
		return s.explain(err, "the login was refused: renew the credential, or correct store.auth")
	} else if granted == nil || granted.Auth == nil {
		return fault.New(fault.Denied, "the login at auth/%s gave no token: correct store.auth.mount", s.mount)
	}
	s.client.SetToken(granted.Auth.ClientToken)
	s.credentials = append(s.credentials, secret.NewValue(granted.Auth.ClientToken))
	s.revocable = !cached && granted.Auth.Accessor != "" // A batch token has none, and is stored nowhere.
	return nil
}

// read returns a reply for a 200 or a 404, and an error for all else.
func (s *session) read(ctx context.Context, path string) (*reply, error) {
	if s.once.Do(func() { s.err = s.open(ctx) }); s.err != nil {
		return nil, s.err
	}
	raw, err := s.client.Logical().ReadRawWithContext(ctx, path)
	if raw != nil {
		defer raw.Body.Close()
	}
	if err != nil && (raw == nil || raw.StatusCode != http.StatusNotFound) {
		return nil, s.explain(err, fmt.Sprintf("the token must be valid, and its policy must allow read on %q", path))
	}
	r := &reply{status: raw.StatusCode}
	if err := json.NewDecoder(raw.Body).Decode(r); err != nil {
		return nil, s.explain(err, "")
	}
	return r, nil
}

func (s *session) explain(err error, cure string) error {
	server := "Vault at " + s.endpoint.Address
	if refusal, ok := errors.AsType[*api.ResponseError](err); ok {
		return remote.Refusal(server, refusal.StatusCode, strings.Join(refusal.Errors, ", "), cure, s.credentials...)
	}
	return remote.Failure(server, err)
}
