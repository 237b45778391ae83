package oci

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A bundle is the folder in which an engine describes a container.
type bundle struct {
	dir  string
	spec struct {
		Annotations map[string]string
		Process     struct{ Env []string }
		Mounts      []struct{ Destination, Source string }
		Linux       struct {
			Namespaces []struct{ Type, Path string }
		}
	}
}

func (b *bundle) file() string { return filepath.Join(b.dir, "config.json") }

func readBundle(dir string) (b *bundle, err error) {
	b = new(bundle)
	if b.dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	return b, readJSON(b.file(), &b.spec)
}

func readJSON(path string, out any) error {
	data, err := os.ReadFile(path)
	if err == nil && json.Unmarshal(data, out) != nil {
		return fmt.Errorf("%s is not the JSON that it should be", path)
	}
	return err
}

// netns returns the path of a namespace that the container joins, or nothing for a new one. own is
// false where it has none at all.
func (b *bundle) netns() (path string, own bool) {
	for _, namespace := range b.spec.Linux.Namespaces {
		if namespace.Type == "network" {
			return namespace.Path, true
		}
	}
	return "", false
}

// source returns the node's file that is mounted at a path in the container, or nothing.
func (b *bundle) source(destination string) (source string) {
	for _, mount := range b.spec.Mounts {
		if mount.Destination == destination {
			source = mount.Source
		}
	}
	return source
}

// dropNetRaw takes the capability out of the object at a path of keys in a JSON file, and keeps all else as it is.
func dropNetRaw(file string, keys ...string) error {
	var data json.RawMessage
	err := readJSON(file, &data)
	if err == nil {
		data, err = withoutNetRaw(data, keys)
	}
	if err == nil {
		err = os.WriteFile(file, data, 0o600)
	}
	if err != nil {
		return fmt.Errorf("cannot drop NET_RAW, with which the container could send around its tunnel: %w", err)
	}
	return nil
}

func withoutNetRaw(data json.RawMessage, keys []string) (_ json.RawMessage, err error) {
	var object map[string]json.RawMessage
	if err := json.Unmarshal(data, &object); err != nil {
		return nil, err
	}
	if len(keys) > 0 {
		if inner := object[keys[0]]; inner != nil {
			object[keys[0]], err = withoutNetRaw(inner, keys[1:])
		}
	} else {
		for set, list := range object {
			var names []string
			err = errors.Join(err, json.Unmarshal(list, &names))
			object[set], _ = json.Marshal(slices.DeleteFunc(names, func(name string) bool { return strings.HasSuffix(strings.ToUpper(name), "NET_RAW") }))
		}
	}
	if err != nil {
		return nil, err
	}
	return json.Marshal(object)
}
