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

	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file holds what the OCI specification leaves out, and has to be read from an engine's own files.

func (b *bundle) isPodmans() bool { return b.spec.Annotations["io.container.manager"] == "libpod" }

// dockerFile returns the path of a file in Docker's folder for the container. Its host name is mounted from
// there, or from the folder beside it of the container that it joins.
func (b *bundle) dockerFile(name string) string {
	containers := filepath.Dir(filepath.Dir(b.source("/etc/hostname")))
	return filepath.Join(containers, filepath.Base(b.dir), name)
}

// A storedContainer is a container in podman's storage.
type storedContainer struct {
	ID, Image string
	Names     []string
}

// A storage is the part of podman's storage that a bundle is in, as <driver>-containers/<id>/userdata.
type storage struct {
	// folder is the first of those.
	folder string
	all    []storedContainer
	// own is the bundle's container. Its ID is empty if the storage does not list it.
	own storedContainer
}

func (b *bundle) storage() storage {
	s := storage{folder: filepath.Dir(filepath.Dir(b.dir))}
	for _, list := range []string{"containers.json", "volatile-containers.json"} {
		var some []storedContainer
		_ = readJSON(filepath.Join(s.folder, list), &some) // Either may be missing.
		s.all = append(s.all, some...)
	}
	if i := slices.IndexFunc(s.all, func(c storedContainer) bool { return c.ID == filepath.Base(filepath.Dir(b.dir)) }); i >= 0 {
		s.own = s.all[i]
	}
	return s
}

// tunnelledOriginal returns the name of the container with a tunnel that this one is a clone of, or nothing.
// podman container clone drops the runtime and the annotations, so all that a runtime can go by is the default name, ORIGINAL-clone.
func (b *bundle) tunnelledOriginal() string {
	if !b.isPodmans() {
		return ""
	}
	s := b.storage()
	if len(s.own.Names) == 0 {
		return ""
	}
	name, isClone := strings.CutSuffix(strings.TrimRight(s.own.Names[0], "0123456789"), "-clone")
	i := slices.IndexFunc(s.all, func(c storedContainer) bool { return slices.Contains(c.Names, name) })
	if !isClone || i < 0 {
		return ""
	}
	original, err := readBundle(filepath.Join(s.folder, s.all[i].ID, "userdata"))
	if err != nil || !original.asksForTunnel() {
		return ""
	}
	return name
}

// name returns the engine's for the container, or nothing.
func (b *bundle) name() string {
	if b.isPodmans() {
		return shimOf(b.dir).name
	}
	var docker struct{ Name string }
	_ = readJSON(b.dockerFile("config.v2.json"), &docker) // It is another engine's.
	return cmp.Or(strings.TrimPrefix(docker.Name, "/"), b.spec.Annotations["nerdctl/name"])
}

// checkImage refuses settings that may be an image's. podman before 4.6 passes the annotations of an image's
// manifest on, and nothing then distinguishes them from the operator's.
func (b *bundle) checkImage() error {
	if !b.isPodmans() || !slices.ContainsFunc(slices.Collect(maps.Keys(b.spec.Annotations)), settings.IsAnnotation) {
		return nil
	}
	cure := `if images may choose their own settings, set "environment": true in ` + policyPath()
	s := b.storage()
	if s.own.ID != "" && s.own.Image == "" {
		return nil // It runs from --rootfs.
	}
	// An image in another store, or one that has lost its manifest, cannot be checked.
	var manifest struct{ Annotations map[string]string }
	images := strings.TrimSuffix(s.folder, "-containers") + "-images"
	err := readJSON(filepath.Join(images, s.own.Image, "manifest"), &manifest)
	if s.own.ID == "" || err != nil {
		if shimOf(b.dir).engineIsAtLeast(4, 6) {
			return nil
		}
		return errors.New("the image is not in podman's own storage, so the annotations may be the image's: use podman 4.6 or later; or " +
			cure)
	}
	for key := range manifest.Annotations {
		if _, passed := b.spec.Annotations[key]; passed && settings.IsAnnotation(key) {
			return fmt.Errorf("the image has the annotation %.64q: use another image; or %s", key, cure)
		}
	}
	return nil
}

// hasDockersResolver reports whether that listens in a container, as it does on a user-defined network. What cannot be asked may have it.
func hasDockersResolver(pid int) bool {
	sockets, err := os.ReadFile(fmt.Sprintf("/proc/%d/net/udp", pid))
	address := fmt.Appendf(nil, " %08X:", binary.NativeEndian.Uint32(spec.DockerZone.Resolver.Addr().AsSlice()))
	return err != nil || bytes.Contains(sockets, address)
}

// A hostConfig is what the user has asked of Docker for a container.
type hostConfig struct {
	DNS           []string
	RestartPolicy struct{ Name string }
}

// hostConfig fails for another engine's container.
func (b *bundle) hostConfig() (host hostConfig, err error) {
	err = readJSON(b.dockerFile("hostconfig.json"), &host)
	return host, err
}

// dockerAsksFromNode reports whether Docker's resolver would look the container's names up there, around the
// tunnel. One on the default bridge has no such resolver yet, and gets it from docker network connect.
func (b *bundle) dockerAsksFromNode(pid int) bool {
	host, err := b.hostConfig()
	if err != nil {
		return hasDockersResolver(pid)
	}
	// Docker 26 and later say in this file whom they ask from the node.
	text, _ := os.ReadFile(b.dockerFile("resolv.conf"))
	if stated := regexp.MustCompile(`(?m)^# ExtServers: .*`).Find(text); stated != nil {
		return bytes.Contains(stated, []byte("host("))
	}
	if len(host.DNS) > 0 {
		return false
	}
	// Earlier ones do so only for the node's resolvers on loopback.
	onNode, _ := runner.ReadResolvConf("/etc/resolv.conf")
	return slices.ContainsFunc(onNode, netip.Addr.IsLoopback) || !hasDockersResolver(pid)
}

// dockerRestartsIt reports whether Docker is starting a container again, and will once more if it ends.
func (b *bundle) dockerRestartsIt() bool {
	host, _ := b.hostConfig()
	var docker struct{ HasBeenStartedBefore bool }
	_ = readJSON(b.dockerFile("config.v2.json"), &docker) // It is another engine's.
	return docker.HasBeenStartedBefore && slices.Contains([]string{"always", "unless-stopped", "on-failure"}, host.RestartPolicy.Name)
}
