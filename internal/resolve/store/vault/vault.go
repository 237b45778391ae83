// Package vault keeps secrets in a KV engine of Vault or OpenBao.
package vault

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"strings"

	"golang.org/x/sync/semaphore"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity/kubernetes"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// Store is one mount of one server.
type Store struct {
	login       login
	mount, path string
	// cluster makes the pods' tokens for the kubernetes login.
	cluster *kubernetes.Cluster

	// kvVersion is zero unless the operator has given it.
	kvVersion int
	// finding is held while the version is found out, and guards found.
	finding *semaphore.Weighted
	found   int

	session *session
}

// New reads the store's configuration.
func New(o *strictjson.Object, orchestrator identity.Orchestrator) *Store {
	s := &Store{
		login: readLogin(o.Object("auth"), remote.ReadEndpoint(o, ""), readName(o, "namespace", "")),
		mount: readName(o, "mount", "secret"), path: store.ReadPath(o, "keybridge/{namespace}/{secret}"), kvVersion: o.Int("kvVersion"),
		finding: semaphore.NewWeighted(1),
	}
	s.cluster, _ = orchestrator.(*kubernetes.Cluster)
	if s.cluster == nil && s.login.method == asPod {
		o.Invalid("auth", "the kubernetes login needs a pod: set orchestrator.type to kubernetes")
	}
	if s.kvVersion < 0 || s.kvVersion > 2 {
		o.Invalid("kvVersion", "must be 1 or 2; leave it out to have it found out")
	}
	return s
}

// readName reads a mount or a namespace, which Vault itself writes with a final slash.
func readName(o *strictjson.Object, key, fallback string) string {
	name := strings.Trim(o.String(key, fallback), "/")
	if name != fallback && (placeholder.In(name) || placeholder.CheckPath(name) != nil || fault.Printable(name) != name) {
		o.Invalid(key, "must be a plain path, without placeholders")
	}
	return name
}

// Locate returns the path as vault kv get takes it.
func (s *Store) Locate(ref store.Ref) (string, error) {
	path, err := ref.Expand(s.path, ref.Name)
	return s.mount + "/" + path, err
}

// Fetch reads the newest version, and never an older one.
func (s *Store) Fetch(ctx context.Context, ref store.Ref) (store.Item, error) {
	location, err := s.Locate(ref)
	if err != nil {
		return store.Item{}, err
	}
	var session *session
	if s.login.method == asPod {
		// Never shared: what Vault grants one pod must not serve the next.
		session = newSession(s.login)
		session.podToken, err = s.cluster.PodToken(ctx, ref.Identity, s.login.audience)
		if err != nil {
			return store.Item{}, err
		}
		defer func() { session.revoke(ctx, session.last) }()
	} else {
		session = s.nodeSession()
	}
	version, err := s.version(ctx, session)
	if err != nil {
		return store.Item{}, err
	}
	path := location
	if version == 2 {
		path = s.mount + "/data" + strings.TrimPrefix(location, s.mount)
	}
	r, err := session.read(ctx, path)
	if err != nil {
		return store.Item{}, err
	}
	// The engine may have been upgraded or replaced since its version was found out.
	if r.status == http.StatusNotFound {
		s.forgetVersion(ctx)
	}
	return r.item(location, version)
}

// Probe logs in and asks for the mount. Where only pods can log in, it asks for the server's health.
func (s *Store) Probe(ctx context.Context) error {
	if s.login.method == asPod {
		anonymous := newSession(login{endpoint: s.login.endpoint})
		_, err := anonymous.read(ctx, "sys/leader")
		return err
	}
	_, err := s.findVersion(ctx, s.nodeSession())
	return err
}

// Close ends the login, unless another store still uses it.
func (s *Store) Close(ctx context.Context) {
	sessionsMu.Lock()
	shared := s.session
	s.session = nil
	isLast := shared != nil && shared.users == 1
	if isLast {
		delete(sessions, s.login)
	} else if shared != nil {
		shared.users--
	}
	sessionsMu.Unlock()
	if isLast {
		shared.revoke(ctx, shared.last)
	}
}

// nodeSession returns the session that the stores with an equal login share.
func (s *Store) nodeSession() *session {
	sessionsMu.Lock()
	defer sessionsMu.Unlock()
	if sessions[s.login] == nil {
		sessions[s.login] = newSession(s.login)
	}
	if s.session == nil {
		s.session = sessions[s.login]
		s.session.users++
	}
	return s.session
}

func (s *Store) version(ctx context.Context, session *session) (_ int, err error) {
	if s.kvVersion != 0 {
		return s.kvVersion, nil
	}
	if err := s.finding.Acquire(ctx, 1); err != nil {
		return 0, remote.Failure(session.server(), err)
	}
	defer s.finding.Release(1)
	if s.found == 0 {
		s.found, err = s.findVersion(ctx, session)
	}
	return s.found, err
}

func (s *Store) forgetVersion(ctx context.Context) {
	if err := s.finding.Acquire(ctx, 1); err == nil {
		s.found = 0
		s.finding.Release(1)
	}
}

func (s *Store) findVersion(ctx context.Context, session *session) (int, error) {
	r, err := session.read(ctx, "sys/internal/ui/mounts/"+s.mount)
	if fault.CodeOf(err) == fault.Denied && !errors.As(err, new(loginError)) {
		return 0, fault.New(fault.Denied, "the mount %q does not exist, or the token has expired or has no right in it: %w", s.mount, err)
	}
	if err != nil {
		return 0, err
	}
	var mount struct {
		Type, Path string
		Options    struct{ Version string }
	}
	if json.Unmarshal(r.Data, &mount) != nil || mount.Type != "kv" && mount.Type != "generic" || mount.Path != s.mount+"/" {
		return 0, fault.New(fault.BadConfig, "%q is not the mount of a KV engine: correct store.mount, or set store.kvVersion", s.mount)
	}
	if mount.Options.Version == "2" {
		return 2, nil
	}
	return 1, nil
}

// reply is Vault's envelope.
type reply struct {
	status int
	cached bool
	Auth   struct {
		Token    string `json:"client_token"`
		Accessor string
	}
	Data     json.RawMessage
	Errors   []string
	Warnings []string
}

func (r *reply) item(location string, kvVersion int) (store.Item, error) {
	var versioned struct {
		Data     json.RawMessage
		Metadata struct{ Version int }
	}
	version := ""
	if kvVersion == 2 && json.Unmarshal(r.Data, &versioned) == nil && versioned.Metadata.Version != 0 {
		r.Data = versioned.Data
		version = strconv.Itoa(versioned.Metadata.Version)
	}
	switch {
	case r.status != http.StatusNotFound:
	case version != "":
		return store.Item{}, store.Gone("the newest version (%s) of %q is deleted, and an older one is never used: "+
			"undelete it, or write a new one", version, location)
	// An empty list of errors is how a mount says that it has no such item.
	case r.Errors != nil && len(r.Errors)+len(r.Warnings) == 0:
		return store.Item{}, store.Gone("there is nothing at %q: write it with vault kv put", location)
	default:
		return store.Item{}, fault.New(fault.Missing, "no KV engine of version %d answers for %q: correct store.mount or store.kvVersion",
			kvVersion, location)
	}
	var values map[string]json.RawMessage
	if json.Unmarshal(r.Data, &values) != nil {
		return store.Item{}, fault.New(fault.Unusable, "%q is not a map of fields: write it with vault kv put", location)
	}
	fields := map[string]string{}
	for name, raw := range values {
		text := string(raw) // What is not a string stays JSON.
		_ = json.Unmarshal(raw, &text)
		fields[name] = text
	}
	return store.NewItem(fields, version)
}
