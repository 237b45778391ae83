package oci

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
)

// A bundle is the folder in which an engine describes a container.
type bundle struct {
	dir  string
	spec struct {
		Annotations map[string]string
		Process     struct {
			Args, Env    []string
			Capabilities capabilities
		}
		Mounts []struct{ Destination, Source string }
		Linux  struct {
			Namespaces []struct{ Type, Path string }
		}
	}
}

func (b *bundle) file() string { return filepath.Join(b.dir, "config.json") }

func readBundle(dir string) (b *bundle, err error) {
	b = new(bundle)
	b.dir, err = filepath.Abs(dir)
	if err != nil {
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

// An editor makes one JSON value of another.
type editor func(json.RawMessage) (json.RawMessage, error)

func rewrite(file string, change editor) error {
	var data json.RawMessage
	if err := readJSON(file, &data); err != nil {
		return err
	}
	data, err := change(data)
	if err != nil {
		return err
	}
	return os.WriteFile(file, data, 0o600)
}

// edit changes the value at a path of keys, if there is one, and keeps all else as it is.
func edit(data json.RawMessage, keys []string, change editor) (json.RawMessage, error) {
	if len(keys) == 0 {
		return change(data)
	}
	var object map[string]json.RawMessage
	err := json.Unmarshal(data, &object)
	if err != nil || object[keys[0]] == nil {
		return data, err
	}
	inner, err := edit(object[keys[0]], keys[1:], change)
	if err != nil {
		return nil, err
	}
	object[keys[0]] = inner
	return json.Marshal(object)
}
