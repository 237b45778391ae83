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

	"github.com/containernetworking/cni/pkg/types"
	"github.com/google/renameio/v2"
	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// This file keeps a namespace's DNS queries in the namespace. A resolver that is asked over a socket in
// the file system would make them on the node, around the tunnel.

// marker begins each file that the runner writes.
const marker = "# Written by keybridgectl.\n"

// resolversOf returns the tunnel's own, or else those of the node's that are not on its loopback, where systemd-resolved has its stub.
func resolversOf(own types.DNS) (servers, search []string) {
	if len(own.Nameservers) > 0 {
		return own.Nameservers, own.Search
	}
	for _, path := range []string{"/etc/resolv.conf", resolvedFolder + "/resolv.conf"} {
		onNode, domains := ReadResolvConf(path)
		for _, addr := range onNode {
			if !addr.IsLoopback() && addr.Zone() == "" {
				servers = append(servers, addr.String())
			}
		}
		if servers != nil {
			return servers, domains
		}
	}
	return nil, nil
}

// resolverFiles returns the content of the files of /etc that a namespace has its own of.
func resolverFiles(own types.DNS) map[string][]byte {
	servers, search := resolversOf(own)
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
	return map[string][]byte{"resolv.conf": resolver, "nsswitch.conf": slices.Concat([]byte(marker+hosts), services)}
}

// ReadResolvConf returns the name servers and the search domains of such a file, or nothing if it cannot be read.
func ReadResolvConf(path string) (servers []netip.Addr, search []string) {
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

// writeReadable makes a file that any user can read, whatever the umask.
func writeReadable(path string, content []byte) error {
	return renameio.WriteFile(path, content, 0o644, renameio.WithStaticPermissions(0o644), renameio.WithTempDir(filepath.Dir(path)))
}

// etc is where ip netns exec expects a namespace's own files.
func (n *Namespace) etc() string { return filepath.Join("/etc/netns", n.Name) }

// publishResolver writes the resolver files there, and leaves those that an operator has written.
func (n *Namespace) publishResolver() (err error) {
	if err := os.MkdirAll(n.etc(), 0o755); err != nil {
		return err
	}
	for name, content := range resolverFiles(n.dns) {
		path := filepath.Join(n.etc(), name)
		old, missing := os.ReadFile(path)
		if missing != nil || bytes.HasPrefix(old, []byte(marker)) {
			err = errors.Join(err, writeReadable(path, content))
		}
	}
	return err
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

// Exposed returns the processes in the namespace that can ask a resolver of the node's, and the socket by which.
func (n *Namespace) Exposed() map[int]string {
	ns, err := netns.Open(n.Path())
	if err != nil {
		return nil
	}
	defer ns.Close()
	exposed := map[int]string{}
	for _, socket := range []string{"/run/nscd/socket", "/run/avahi-daemon/socket", resolvedFolder + "/io.systemd.Resolve"} {
		onNode, err := os.Stat(socket)
		if err != nil {
			continue
		}
		for _, pid := range ns.Processes() {
			inside, _ := os.Stat(fmt.Sprint("/proc/", pid, "/root", socket))
			if os.SameFile(onNode, inside) {
				exposed[pid] = socket
			}
		}
	}
	return exposed
}
