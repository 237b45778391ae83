package lab

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containernetworking/plugins/pkg/netlinksafe"
	"github.com/google/nftables"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// Write collects what keybridge prints.
func (l *Lab) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.printed = append(l.printed, p...)
	return len(p), nil
}

// Printed returns all that keybridge has printed so far.
func (l *Lab) Printed() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return string(l.printed)
}

// Private names folders of the lab that belong to a store, and so may hold keys. "secrets" and
// "servers" are such from the start.
func (l *Lab) Private(folders ...string) { l.private = append(l.private, folders...) }

// KeyLeaks lists the places outside the store where a key can be found, in base64 or hex:
// output, logs, state, libcni's cache, and every process's arguments and environment.
func (l *Lab) KeyLeaks() (places []string) {
	texts := map[string][]byte{"the output": []byte(l.Printed())}
	files, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	environs, _ := filepath.Glob("/proc/[0-9]*/environ")
	_ = filepath.WalkDir(l.Dir, func(path string, entry fs.DirEntry, err error) error {
		if slices.Contains(l.private, strings.TrimPrefix(path, l.Dir+"/")) {
			return fs.SkipDir
		} else if err == nil && entry.Type().IsRegular() {
			files = append(files, path)
		}
		return nil
	})
	for _, path := range append(files, environs...) {
		texts[path], _ = os.ReadFile(path) // Processes end, and a namespace's mount cannot be read.
	}
	for place, text := range texts {
		if l.hasKey(text) {
			places = append(places, place)
		}
	}
	return places
}

// hasKey looks for the middle of each key, so that one with a character missing at either end is found too.
func (l *Lab) hasKey(text []byte) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range len(text) - keyPart + 1 {
		if l.issued[string(text[i:i+keyPart])] {
			return true
		}
	}
	return false
}

// keyPart is how many characters of a key are looked for.
const keyPart = 36

// Issued adds a key to those that must not leak.
func (l *Lab) Issued(key wgtypes.Key) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.issued[key.String()[4:][:keyPart]] = true
	l.issued[hex.EncodeToString(key[:])[14:][:keyPart]] = true
}

func (l *Lab) assertNoKeyLeaked() { assert.Empty(l, l.KeyLeaks(), "a key has leaked") }

// assertNoRace is for make race, whose programs print what they find and go on.
func (l *Lab) assertNoRace() {
	printed := l.Printed()
	logs, _ := filepath.Glob(l.Path("*.log"))
	for _, path := range logs {
		text, _ := os.ReadFile(path)
		printed += string(text)
	}
	_, report, found := strings.Cut(printed, "WARNING: DATA RACE")
	assert.False(l, found, "a data race:%.6000s", report)
}

// Workers returns the process ids of the lab's workers.
func (l *Lab) Workers() []int { return l.daemons("worker") }

// Forwarders returns those of its DNS forwarders.
func (l *Lab) Forwarders() []int { return l.daemons("forwarder") }

func (l *Lab) daemons(kind string) (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
	for _, path := range paths {
		args, _ := os.ReadFile(path)
		// The default state folder may be a link into the lab.
		if target, err := os.Readlink("/run/keybridge"); err == nil {
			args = bytes.Replace(args, []byte("\x00/run/keybridge/"), []byte("\x00"+target+"/"), 1)
		}
		if bytes.HasPrefix(args, []byte("keybridge-"+kind+"\x00"+l.Dir+"/")) {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, pid)
		}
	}
	return pids
}

// Memory returns a field of a process's status, such as RssAnon or VmHWM, in MiB.
func Memory(pid int, field string) (mib float64) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, after, _ := strings.Cut(string(text), field+":")
	_, _ = fmt.Sscan(after, &mib)
	return mib / 1024
}

// KillTunnel ends a workload's tunnel in the engine's own way: its worker dies, or its link is deleted.
func (l *Lab) KillTunnel(h *Host) {
	l.Helper()
	before := h.Link("wg0")
	require.NotNil(l, before)
	if Engine == "kernel" {
		h.DeleteLink("wg0")
		return
	}
	l.SignalWorker(h, unix.SIGKILL)
	l.Eventually("the link has gone with its worker", func() bool {
		now := h.Link("wg0")
		return now == nil || now.Attrs().Index != before.Attrs().Index // An agent may have made another already.
	})
}

// SignalWorker sends a signal to a workload's, if it has one.
func (l *Lab) SignalWorker(h *Host, signal unix.Signal) {
	for _, pid := range l.Workers() {
		args, _ := os.ReadFile(fmt.Sprint("/proc/", pid, "/cmdline"))
		if bytes.Contains(args, []byte(h.Path+"\x00")) {
			_ = unix.Kill(pid, signal) // It may just have ended.
		}
	}
}

// DeleteLink removes an interface.
func (h *Host) DeleteLink(name string) {
	link := h.Link(name)
	require.NotNil(h.t, link, name)
	h.Must(func() error { return netlink.LinkDel(link) })
}

// FlushFirewall does what a firewall service does when it restarts.
func (h *Host) FlushFirewall() {
	h.Must(func() error {
		var c nftables.Conn
		c.FlushRuleset()
		return c.Flush()
	})
}

// Rules returns the routing rules beside the kernel's own.
func (h *Host) Rules() (rules []netlink.Rule) {
	h.Must(func() error {
		all, err := netlink.RuleList(netlink.FAMILY_ALL)
		for _, rule := range all {
			if rule.Protocol != unix.RTPROT_KERNEL {
				rules = append(rules, rule)
			}
		}
		return err
	})
	return rules
}

// Contents lists a namespace's links, keybridge's kind of tables, extra rules and extra routes.
func (h *Host) Contents() (found []string) {
	for _, rule := range h.Rules() {
		found = append(found, rule.String())
	}
	h.Must(func() error {
		links, err := netlinksafe.LinkList()
		for _, link := range links {
			if name := link.Attrs().Name; name != "lo" && name != "uplink" && link.Type() != "bridge" && link.Attrs().EncapType != "sit" {
				found = append(found, "link "+name)
			}
		}
		routes, routesErr := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{}, netlink.RT_FILTER_TABLE)
		for _, route := range routes {
			if route.Table > unix.RT_TABLE_LOCAL {
				found = append(found, "route "+route.String())
			}
		}
		tables, tablesErr := new(nftables.Conn).ListTables()
		for _, table := range tables {
			if table.Family == nftables.TableFamilyINet || table.Family == nftables.TableFamilyNetdev {
				found = append(found, "table "+table.Name)
			}
		}
		return errors.Join(err, routesErr, tablesErr)
	})
	return found
}

// Leases lists the addresses that host-local has handed out. A killed host-local can leave an
// empty file, which is no lease.
func (l *Lab) Leases() (addresses []string) {
	paths, _ := filepath.Glob(l.Path("leases", "*", "*"))
	for _, path := range paths {
		owner, _ := os.ReadFile(path)
		if _, err := netip.ParseAddr(filepath.Base(path)); err == nil && len(owner) > 0 {
			addresses = append(addresses, filepath.Base(path))
		}
	}
	return addresses
}

// Leftovers lists every lease, link, rule, socket, record and process of an attachment, on the
// node and in these namespaces. The bridge belongs to the network, and stays.
func (l *Lab) Leftovers(workloads ...*Workload) []string {
	found := append(l.Leases(), l.Node.Contents()...)
	for _, w := range workloads {
		found = append(found, w.Contents()...)
	}
	state, _ := filepath.Glob(l.Path("state", "*", "*"))
	// A server's outage is the node's, and no attachment's.
	state = slices.DeleteFunc(state, func(path string) bool { return strings.Contains(path, "/.outages/") })
	for _, pid := range append(l.Workers(), l.Forwarders()...) {
		found = append(found, fmt.Sprint("process ", pid))
	}
	return append(found, state...)
}

// RequireClean fails if anything is left. The kernel takes a dead namespace's links away in the
// background, so that much is waited for.
func (l *Lab) RequireClean(workloads ...*Workload) {
	l.Helper()
	left := l.Leftovers(workloads...)
	for deadline := time.Now().Add(Timeout); len(left) > 0 && time.Now().Before(deadline); left = l.Leftovers(workloads...) {
		if len(workloads) > 0 || slices.ContainsFunc(left, func(s string) bool { return !strings.HasPrefix(s, "link veth") }) {
			break
		}
		time.Sleep(20 * time.Millisecond)
	}
	require.Empty(l, left)
}

// WatchOpens returns a count of the files in a folder that have been opened since it was last called.
func WatchOpens(t T, folder string) (count func() int) {
	fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	require.NoError(t, err)
	t.Cleanup(func() { _ = unix.Close(fd) })
	_, err = unix.InotifyAddWatch(fd, folder, unix.IN_OPEN)
	require.NoError(t, err)
	return func() (opens int) {
		events := make([]byte, 1<<20)
		size, _ := unix.Read(fd, events)
		for events = events[:max(size, 0)]; len(events) > 0; {
			var event unix.InotifyEvent
			_, _ = binary.Decode(events, binary.NativeEndian, &event)
			if event.Mask&unix.IN_ISDIR == 0 {
				opens++
			}
			events = events[unix.SizeofInotifyEvent+event.Len:]
		}
		return opens
	}
}
