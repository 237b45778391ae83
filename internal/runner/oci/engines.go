package oci

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/keybridge-cni/keybridge/internal/resolve/settings"
)

// This file holds what the OCI specification does not tell, and has to be read from an engine's own files.

func (b *bundle) isPodmans() bool { return b.spec.Annotations["io.container.manager"] == "libpod" }

// dockerFile returns the path of a file in Docker's folder for the container. Its host name is mounted from there.
func (b *bundle) dockerFile(name string) string {
	return filepath.Join(filepath.Dir(b.source("/etc/hostname")), name)
}

// A stored is a container in podman's storage.
type stored struct {
	ID, Image string
	Names     []string
}

// inStorage finds the container of a bundle, which is <driver>-containers/<id>/userdata.
func (b *bundle) inStorage() (c stored, folder string) {
	own := filepath.Dir(b.dir)
	for _, list := range []string{"containers.json", "volatile-containers.json"} {
		var all []stored
		_ = readJSON(filepath.Join(filepath.Dir(own), list), &all) // Either may be missing.
		if i := slices.IndexFunc(all, func(c stored) bool { return c.ID == filepath.Base(own) }); i >= 0 {
			return all[i], filepath.Dir(own)
		}
	}
	return stored{}, ""
}

// name returns the engine's for the container, or nothing.
func (b *bundle) name() string {
	if c, _ := b.inStorage(); len(c.Names) > 0 {
		return c.Names[0]
	}
	var docker struct{ Name string }
	_ = readJSON(b.dockerFile("config.v2.json"), &docker) // It is another engine's.
	return cmp.Or(strings.TrimPrefix(docker.Name, "/"), b.spec.Annotations["nerdctl/name"])
}

// checkImage refuses settings that may be an image's. podman passes the annotations of an image's
// manifest on, and nothing then tells them from the operator's.
func (b *bundle) checkImage() error {
	if !b.isPodmans() || !slices.ContainsFunc(slices.Collect(maps.Keys(b.spec.Annotations)), settings.IsAnnotation) {
		return nil
	}
	const cure = `if images may choose their own settings, set "environment": true in ` + PolicyFile
	c, folder := b.inStorage()
	if folder != "" && c.Image == "" {
		return nil // It runs from --rootfs.
	}
	// An image in another store, or one that has lost its manifest, cannot be checked.
	var manifest struct{ Annotations map[string]string }
	if folder == "" || readJSON(filepath.Join(strings.TrimSuffix(folder, "-containers")+"-images", c.Image, "manifest"), &manifest) != nil {
		return errors.New("the image is not in podman's own storage, so the annotations may be the image's; " + cure)
	}
	for key := range manifest.Annotations {
		if _, passed := b.spec.Annotations[key]; passed && settings.IsAnnotation(key) {
			return fmt.Errorf("the image has the annotation %.64q: use another image; or %s", key, cure)
		}
	}
	return nil
}

// resolvers returns the container's name servers and search domains.
func resolvers(path string) (servers []netip.Addr, search []string) {
	c, err := dns.ClientConfigFromFile(path)
	if err != nil {
		return nil, nil
	}
	for _, text := range c.Servers {
		if addr, err := netip.ParseAddr(text); err == nil {
			servers = append(servers, addr)
		}
	}
	return servers, c.Search
}

// checkDockersResolver refuses a container whose names dockerd would look up from the node. Its resolver
// listens at 127.0.0.11 inside the container, where the kill switch takes it for the container's own.
func (b *bundle) checkDockersResolver(pid int) error {
	sockets, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/udp", pid))
	if err != nil || !bytes.Contains(sockets, fmt.Appendf(nil, " %08X:", binary.NativeEndian.Uint32([]byte{127, 0, 0, 11}))) {
		return err
	}
	// With --dns it asks from inside. Without, Docker 26 and later say in this file whom they ask from
	// the node, and earlier ones do so for the node's resolvers on loopback.
	var host struct{ DNS []string }
	text, err := os.ReadFile(b.dockerFile("resolv.conf"))
	if err = errors.Join(err, readJSON(b.dockerFile("hostconfig.json"), &host)); err == nil {
		onNode, _ := resolvers("/etc/resolv.conf")
		if stated := regexp.MustCompile(`(?m)^# ExtServers: .*`).Find(text); stated != nil && !bytes.Contains(stated, []byte("host(")) ||
			stated == nil && (len(host.DNS) > 0 || !slices.ContainsFunc(onNode, netip.Addr.IsLoopback)) {
			return nil
		}
	}
	return errors.New("Docker would look this container's names up from the node, around the tunnel: " + //nolint:staticcheck // It is a name.
		"add --dns 192.0.2.53, or dns: in a compose file. The tunnel's DNS server answers in that address's place")
}
