package kubesecrets

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net/url"
	"strconv"
	"time"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
)

const (
	// A watch is asked to last between watchFor and twice that.
	watchFor  = 5 * time.Minute
	watchCure = "give the ClusterRole keybridge-secret-reader the verbs list and watch, by applying keybridge's manifests again"
)

var errEnded = fault.New(fault.TryAgain, "the API server has ended the watch early")

type metadata struct {
	Metadata struct{ ResourceVersion string }
}

// Scope is the Secret.
func (*Store) Scope(ref store.Ref) string { return ref.Namespace + "/" + ref.Name }

// Watch lists the one Secret, and watches it from there. It asks for metadata only.
func (s *Store) Watch(ctx context.Context, ref store.Ref, seen func(store.State)) error {
	path, err := ref.Expand("/api/v1/namespaces/{namespace}/secrets", ref.Name)
	if err != nil {
		return err
	}
	path += "?fieldSelector=" + url.QueryEscape("metadata.name="+ref.Name)
	report := func(version string) {
		seen(func(store.Ref) store.Stamp { return store.Stamp{Version: version} })
	}
	from, err := s.list(ctx, path, report)
	for err == nil {
		from, err = s.watch(ctx, path, from, report)
	}
	return err
}

// list returns the resourceVersion to watch from. The API server answers from its cache.
func (s *Store) list(ctx context.Context, path string, report func(version string)) (from string, err error) {
	ctx, cancel := context.WithTimeout(remote.Streaming(ctx), time.Minute)
	defer cancel()
	var list struct {
		metadata
		Items []metadata
	}
	err = s.cluster.Stream(ctx, path+"&resourceVersion=0", "PartialObjectMetadataList", watchCure, func(d *json.Decoder) error {
		return d.Decode(&list)
	})
	if err != nil {
		return "", err
	}
	version := ""
	for _, item := range list.Items {
		version = item.Metadata.ResourceVersion
	}
	report(version)
	return list.Metadata.ResourceVersion, nil
}

// watch reports changes until its time is over, and returns the resourceVersion at which the next watch goes on.
func (s *Store) watch(ctx context.Context, path, from string, report func(version string)) (next string, err error) {
	lasts := watchFor + rand.N(watchFor)
	began := time.Now()
	ctx, cancel := context.WithTimeout(remote.Streaming(ctx), lasts+time.Minute)
	defer cancel()
	query := url.Values{
		"watch": {"true"}, "allowWatchBookmarks": {"true"}, "resourceVersion": {from},
		"timeoutSeconds": {strconv.Itoa(int(lasts.Seconds()))},
	}
	err = s.cluster.Stream(ctx, path+"&"+query.Encode(), "PartialObjectMetadata", watchCure, func(d *json.Decoder) error {
		for {
			var event struct {
				Type   string
				Object metadata
			}
			err := d.Decode(&event)
			if errors.Is(err, io.EOF) && time.Since(began) >= watchFor {
				return nil
			}
			if err != nil || event.Type == "ERROR" {
				return errEnded
			}
			from = event.Object.Metadata.ResourceVersion
			switch event.Type {
			case "ADDED", "MODIFIED":
				report(from)
			case "DELETED":
				report("")
			}
		}
	})
	return from, err
}
