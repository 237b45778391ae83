package variables

import (
	"context"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
)

// Nomad holds a query for blockFor, and a random sixteenth more. queryPace bounds the queries while Variables keep changing.
const blockFor, queryPace = 5 * time.Minute, time.Second

// Scope is the namespace.
func (*Store) Scope(ref store.Ref) string { return ref.Namespace }

// Watch repeats one blocking query, which lists paths and versions but no values. In a policy, read includes list.
func (s *Store) Watch(ctx context.Context, ref store.Ref, seen func(store.State)) error {
	pace := rate.NewLimiter(rate.Every(queryPace), 2)
	var index uint64
	for {
		if err := pace.Wait(ctx); err != nil {
			return err
		}
		versions, next, err := s.list(ctx, ref.Namespace, index)
		if err != nil {
			return err
		}
		seen(func(ref store.Ref) store.Stamp {
			path, _ := s.Locate(ref) // It has been fetched from there.
			return store.Stamp{Version: versions[path]}
		})
		// An index that goes back is that of a restored cluster.
		if next < index {
			next = 0
		}
		index = next
	}
}

// list returns the version of each path, once Nomad's index has passed the given one.
func (s *Store) list(ctx context.Context, namespace string, after uint64) (versions map[string]string, index uint64, err error) {
	ctx, cancel := context.WithTimeout(remote.Streaming(ctx), blockFor+time.Minute)
	defer cancel()
	prefix, _, _ := strings.Cut(s.path, "{")
	query := url.Values{
		"namespace": {namespace}, "prefix": {prefix}, "index": {strconv.FormatUint(after, 10)}, "wait": {blockFor.String()},
	}
	var variables []struct {
		Path        string
		ModifyIndex uint64
	}
	needs := fmt.Sprintf("list on the Variables %q in the namespace %q", prefix+"*", namespace)
	index, err = s.agent.Get(ctx, "/v1/vars", query, needs, &variables)
	versions = map[string]string{}
	for _, variable := range variables {
		versions[variable.Path] = strconv.FormatUint(variable.ModifyIndex, 10)
	}
	return versions, index, err
}
