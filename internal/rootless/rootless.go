// Package rootless is for an ordinary user: where that user's files are, and the user namespaces in which the tunnels live.
package rootless

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strconv"

	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
)

// IsOutside reports whether this process is an ordinary user's.
func IsOutside() bool { return os.Geteuid() != 0 }

// IsInside reports whether it is root only in a user namespace, as under rootless podman.
func IsInside() bool { return os.Geteuid() == 0 && !netns.OwnsNode() }

// Applies reports either.
func Applies() bool { return IsOutside() || IsInside() }

// IDs returns those that the user has outside.
func IDs() (uid, gid int) {
	if IsOutside() {
		return os.Geteuid(), os.Getegid()
	}
	return outerRoot("/proc/self/uid_map"), outerRoot("/proc/self/gid_map")
}

// outerRoot reads a map's first line, which is root's.
func outerRoot(path string) (outer int) {
	text, _ := os.ReadFile(path) // Without /proc no namespace could have been made.
	var inner int
	_, _ = fmt.Sscan(string(text), &inner, &outer)
	return outer
}

// StateDir returns the user's state folder.
func StateDir() (string, error) {
	dir, err := RuntimeDir()
	if err != nil {
		return "", err
	}
	return filepath.Join(dir, "keybridge"), nil
}

// RuntimeDir returns what /run is for root.
func RuntimeDir() (string, error) {
	dir := os.Getenv("XDG_RUNTIME_DIR")
	if !filepath.IsAbs(dir) {
		uid, _ := IDs()
		dir = fmt.Sprint("/run/user/", uid)
	}
	if _, err := os.Stat(dir); err != nil {
		return "", fmt.Errorf("there is no folder for this user's state: "+
			"log in as that user, or set XDG_RUNTIME_DIR to a private folder: %w", err)
	}
	return dir, nil
}

// ConfigDir returns what /etc/keybridge is for root.
func ConfigDir() (string, error) {
	if dir, err := os.UserConfigDir(); err == nil {
		return filepath.Join(dir, "keybridge"), nil
	}
	// An engine may have emptied the environment.
	uid, _ := IDs()
	u, err := user.LookupId(strconv.Itoa(uid))
	if err != nil {
		return "", errors.New("this user has no home folder: set HOME or XDG_CONFIG_HOME")
	}
	return filepath.Join(u.HomeDir, ".config", "keybridge"), nil
}

// StoreDir returns the folder of the user's file store.
func StoreDir() (string, error) {
	dir, err := ConfigDir()
	return filepath.Join(dir, "secrets"), err
}
