// Package cgroup gives an attachment's processes a cgroup of their own, under version 1 or 2. They then
// count against no runtime's limits, and do not end when systemd stops the unit that has started them.
package cgroup

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	mounts = "/sys/fs/cgroup"
	// parent holds every group, at the top of each hierarchy.
	parent = "keybridge"
	// MemoryLimit is twice what a worker needs at most.
	MemoryLimit = 256 << 20
)

// Group is a cgroup's name.
type Group string

// A hierarchy is a mounted tree of cgroups.
type hierarchy struct {
	mount string
	v2    bool
	// own is set where a group is made: for the limit, and where systemd tracks processes.
	own bool
	// atTop is set when the calling thread is in no cgroup of it.
	atTop bool
}

func hierarchies() (found []hierarchy) {
	text, _ := os.ReadFile("/proc/thread-self/cgroup") // A kernel without cgroups has none.
	for line := range strings.Lines(string(text)) {
		_, rest, _ := strings.Cut(line, ":")
		controllers, path, _ := strings.Cut(rest, ":")
		h := hierarchy{mount: filepath.Join(mounts, strings.TrimPrefix(controllers, "name=")), v2: controllers == "", atTop: path == "/\n"}
		h.own = h.v2 || controllers == "memory" || controllers == "name=systemd"
		if h.v2 && !h.isMounted() {
			h.mount = filepath.Join(mounts, "unified")
		}
		if (h.own || !h.atTop) && h.isMounted() {
			found = append(found, h)
		}
	}
	return found
}

func (h hierarchy) isMounted() bool {
	var fs unix.Statfs_t
	return unix.Statfs(h.mount, &fs) == nil && (h.v2 && fs.Type == unix.CGROUP2_SUPER_MAGIC || !h.v2 && fs.Type == unix.CGROUP_SUPER_MAGIC)
}

// write does nothing where the file is missing or closed: the process then runs with less of a cgroup.
func write(dir, name, value string) {
	if f, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY, 0); err == nil {
		_, _ = f.WriteString(value)
		_ = f.Close()
	}
}

// Prepare makes the group, as far as the node allows, for the children of the calling thread. Under
// version 1 it moves that thread, which must therefore end afterwards. Under version 2 it returns the
// folder to start them in, and otherwise nil. Moving a whole process would wait for an RCU grace period.
func (g Group) Prepare() (folder *os.File) {
	limit := strconv.Itoa(MemoryLimit)
	for _, h := range hierarchies() {
		dir := filepath.Join(h.mount, parent, string(g))
		switch {
		case !h.own:
			write(h.mount, "tasks", "0")
		case os.MkdirAll(dir, 0o755) != nil:
		case !h.v2:
			write(dir, "memory.limit_in_bytes", limit)
			write(dir, "tasks", "0")
		default:
			_, err := os.Stat(filepath.Join(dir, "memory.max"))
			if err != nil && h.mount == mounts {
				write(h.mount, "cgroup.subtree_control", "+memory")
				write(filepath.Dir(dir), "cgroup.subtree_control", "+memory")
			}
			write(dir, "memory.max", limit)
			folder, _ = os.Open(dir)
		}
	}
	return folder
}

// Remove takes the group away. It waits a moment for processes that are ending.
func (g Group) Remove() (err error) {
	deadline := time.Now().Add(2 * time.Second)
	for _, h := range hierarchies() {
		dir := filepath.Join(h.mount, parent, string(g))
		if _, missing := os.Stat(dir); missing != nil {
			continue
		}
		one := os.Remove(dir)
		for ; errors.Is(one, unix.EBUSY) && time.Now().Before(deadline); one = os.Remove(dir) {
			time.Sleep(2 * time.Millisecond)
		}
		err = errors.Join(err, one)
	}
	return err
}

// RemoveParent takes away the cgroup that holds all groups, where there are none.
func RemoveParent() {
	for _, h := range hierarchies() {
		_ = unix.Rmdir(filepath.Join(h.mount, parent))
	}
}
