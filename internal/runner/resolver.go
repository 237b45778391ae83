package runner

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"
)

// This file keeps a namespace's look-ups in the namespace. A resolver that is asked over a socket in
// the file system would make them on the node, around the tunnel.

// marker begins each file that the runner writes.
const marker = "# Written by keybridgectl.\n"

// resolverFiles returns the content of the files of /etc that the namespace has its own of.
func (n *Namespace) resolverFiles() (files map[string][]byte, warnings []string) {
	servers, search := n.dns.Nameservers, n.dns.Search
	if len(servers) == 0 {
		servers, search = nodeResolvers()
		warnings = append(warnings, fmt.Sprintf("the tunnel has no DNS server, so the node's are asked (%s), which a full tunnel may not reach: "+
			"add DNS to the WireGuard file, or --bypass for the resolver", strings.Join(servers, ", ")))
	}
	resolver := []byte(marker)
	for _, server := range servers {
		resolver = fmt.Appendf(resolver, "nameserver %s\n", server)
	}
	if len(search) > 0 {
		resolver = fmt.Appendf(resolver, "search %s\n", strings.Join(search, " "))
	}
	services, _ := os.ReadFile("/etc/nsswitch.conf") // With musl there is none.
	hosts := "hosts: files dns\n"
	if bytes.Contains(services, []byte("myhostname")) {
		hosts = "hosts: files myhostname dns\n"
	}
	services = regexp.MustCompile(`(?m)^\s*hosts\s*:.*\n?`).ReplaceAll(services, nil)
	return map[string][]byte{"resolv.conf": resolver, "nsswitch.conf": slices.Concat([]byte(marker+hosts), services)}, warnings
}

// nodeResolvers returns those that are not on the node's loopback, where systemd-resolved has its stub.
func nodeResolvers() (servers, search []string) {
	for _, path := range []string{"/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"} {
		if c, err := dns.ClientConfigFromFile(path); err == nil && len(servers) == 0 {
			search, servers = c.Search, slices.DeleteFunc(c.Servers, func(text string) bool {
				addr, err := netip.ParseAddr(text)
				return err != nil || addr.IsLoopback() || addr.Zone() != ""
			})
		}
	}
	return servers, search
}

// mountResolver gives the calling thread a mount namespace with the namespace's own resolver files, and
// without the node's resolver sockets. The thread must end afterwards.
func (n *Namespace) mountResolver(files map[string][]byte) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	} else if err := unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
		return err
	}
	for name, content := range files {
		if err := errors.Join(os.WriteFile(n.file(name), content, 0o644), os.Chmod(n.file(name), 0o644)); err != nil {
			return err
		}
		// Unlike a bind mount, this covers a symbolic link itself, wherever that leads.
		tree, err := unix.OpenTree(unix.AT_FDCWD, n.file(name), unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err == nil {
			err = errors.Join(unix.MoveMount(tree, "", unix.AT_FDCWD, "/etc/"+name, unix.MOVE_MOUNT_F_EMPTY_PATH), unix.Close(tree))
		}
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("/etc/%s: %w", name, err)
		}
	}
	hidden := []string{"/var/run/nscd", "/run/avahi-daemon", "/run/systemd/resolve"}
	if _, err := os.Stat("/run/systemd/resolve"); err == nil {
		hidden = append(hidden, "/run/dbus") // systemd-resolved answers on the system bus too.
	}
	for _, folder := range hidden {
		if err := unix.Mount("tmpfs", folder, "tmpfs", unix.MS_RDONLY, "mode=755"); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("%s: %w", folder, err)
		}
	}
	return nil
}

// etc is where ip netns exec looks for a namespace's own files.
func (n *Namespace) etc() string { return filepath.Join("/etc/netns", n.Name) }

// publishResolver writes the resolver files there, and leaves those that an operator has written.
func (n *Namespace) publishResolver() (warnings []string, err error) {
	files, warnings := n.resolverFiles()
	if err := os.MkdirAll(n.etc(), 0o755); err != nil {
		return nil, err
	}
	for name, content := range files {
		path := filepath.Join(n.etc(), name)
		if old, missing := os.ReadFile(path); missing != nil || bytes.HasPrefix(old, []byte(marker)) {
			err = errors.Join(err, os.WriteFile(path, content, 0o644), os.Chmod(path, 0o644))
		}
	}
	return warnings, err
}

func (n *Namespace) removeResolver() (err error) {
	paths, _ := filepath.Glob(n.etc() + "/*.conf")
	for _, path := range paths {
		if content, _ := os.ReadFile(path); bytes.HasPrefix(content, []byte(marker)) {
			err = errors.Join(err, os.Remove(path))
			_ = unix.Rmdir(n.etc()) // It stays while it has other files.
		}
	}
	return err
}
