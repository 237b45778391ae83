package netns

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// ErrHidden marks a namespace that may well be alive, although its path does not lead to it from here.
var ErrHidden = errors.New("the namespace cannot be seen from here")

// Ref is what it takes to find a namespace again.
type Ref struct {
	Path string
	ID   ID
	// View is that of the process that was given Path. It is zero where it is not known.
	View View
}

// View is what a path's meaning depends on. A process in a container has another than the
// runtime, and there a path that leads nowhere does not prove that the namespace has ended.
type View struct {
	// Mounts identifies the mount namespace.
	Mounts string
	// Folder identifies the path's folder, or for a path in /proc the PID namespace.
	Folder string
}

// Ref describes the namespace as this process sees it.
func (n *NS) Ref() Ref { return Ref{n.Path, n.ID, viewOf(n.Path)} }

func viewOf(path string) View {
	folder := filepath.Dir(path)
	if inProc(path) {
		folder = "/proc/self/ns/pid"
	}
	return View{Mounts: fileID("/proc/self/ns/mnt"), Folder: fileID(folder)}
}

func inProc(path string) bool { return strings.HasPrefix(path, "/proc/") }

func fileID(path string) string {
	var stat unix.Stat_t
	if unix.Stat(path, &stat) != nil {
		return ""
	}
	return fmt.Sprint(stat.Dev, ":", stat.Ino)
}

// Open opens the namespace. Where the path no longer leads to it, the error is [ErrGone] or [ErrHidden].
func (r Ref) Open() (*NS, error) {
	n, err := Reopen(r.Path, r.ID)
	if !errors.Is(err, ErrGone) {
		return n, err
	}
	boot, _ := BootID()
	// A mount that has not reached this process leaves the bare file that it was made on.
	var fs unix.Statfs_t
	bare := unix.Statfs(r.Path, &fs) == nil && fs.Type != unix.NSFS_MAGIC
	if boot == r.ID.Boot && r.View.hides(viewOf(r.Path), bare) {
		return nil, fault.New(fault.BadNetNS,
			"%w: run keybridgectl on the node, or mount the folder of %q into its container, with propagation from the host",
			ErrHidden, r.Path)
	}
	return nil, err
}

// hides reports whether a namespace that was seen in one view could be alive without showing in another.
func (v View) hides(here View, bare bool) bool {
	switch {
	case v.Mounts == here.Mounts:
		return false
	case v == View{}:
		return bare || here.Folder == ""
	}
	return bare || here.Folder != v.Folder
}
