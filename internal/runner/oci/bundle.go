package oci

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/tailscale/hujson"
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

// removeItems rewrites a JSON file without the unwanted items of the lists below a JSON Pointer. All else keeps its value.
func removeItems(file, pointer string, isUnwanted func(item hujson.Value) bool) error {
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	document, err := hujson.Parse(data)
	if err != nil {
		return fmt.Errorf("%s is not the JSON that it should be", file)
	}
	below := document.Find(pointer)
	if below == nil {
		return nil
	}
	for value := range below.All() {
		if list, isList := value.Value.(*hujson.Array); isList {
			list.Elements = slices.DeleteFunc(list.Elements, isUnwanted)
		}
	}
	document.Minimize() // Otherwise a list that has lost its last item could end in a comma.
	return os.WriteFile(file, document.Pack(), 0o600)
}
