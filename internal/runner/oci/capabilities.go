package oci

import (
	"cmp"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/tailscale/hujson"
)

// This file keeps from a tunnelled container the capabilities that lead around its kill switch.

const (
	netAdmin = "NET_ADMIN"
	netRaw   = "NET_RAW"
)

// capabilities holds a process's sets by their names, such as bounding.
type capabilities map[string][]string

func isCapability(name, want string) bool {
	return strings.TrimPrefix(strings.ToUpper(name), "CAP_") == want
}

func (c capabilities) has(want string) bool {
	for _, names := range c {
		if slices.ContainsFunc(names, func(name string) bool { return isCapability(name, want) }) {
			return true
		}
	}
	return false
}

// checkNetAdmin refuses a container that is privileged or has NET_ADMIN, unless the operator allows it.
func (p *policy) checkNetAdmin(b *bundle) error {
	// podman lets a privileged container drop NET_ADMIN, and that container can still take the node over.
	isPrivileged := b.spec.Annotations["io.podman.annotations.privileged"] == "TRUE"
	if !isPrivileged && !b.spec.Process.Capabilities.has(netAdmin) {
		return nil
	}
	return p.refuseNetAdmin(b, "the container %q is privileged or has NET_ADMIN", "take that away, since the tunnel does not need it")
}

// checkExec does the same for the process that exec starts, which a file describes.
func (p *policy) checkExec(s containerState, file string) error {
	var process struct{ Capabilities capabilities }
	if err := readJSON(file, &process); err != nil || !process.Capabilities.has(netAdmin) {
		return err
	}
	b, err := readBundle(s.Bundle)
	if err != nil {
		return err
	}
	return p.refuseNetAdmin(b, "this command would have NET_ADMIN in the container %q", "leave out --privileged")
}

// refuseNetAdmin returns nil for a container whose name is in allowNetAdmin. The cause has a %q for that name.
func (p *policy) refuseNetAdmin(b *bundle, cause, cure string) error {
	name := cmp.Or(b.name(), filepath.Base(b.dir))
	for _, pattern := range p.allowNetAdmin {
		if matches, _ := path.Match(pattern, name); matches {
			return nil
		}
	}
	return fmt.Errorf("%s, so it could remove the kill switch and read the key: %s, or add the container's name to allowNetAdmin in %s",
		fmt.Sprintf(cause, name), cure, policyPath())
}

// dropNetRaw takes the capability out of the sets at a JSON Pointer in a file.
func dropNetRaw(file string, pointer string) error {
	err := removeItems(file, pointer, func(item hujson.Value) bool {
		name, _ := item.Value.(hujson.Literal)
		return isCapability(name.String(), netRaw)
	})
	if err != nil {
		return fmt.Errorf("cannot drop NET_RAW, with which the container could send around its tunnel: %w", err)
	}
	return nil
}
