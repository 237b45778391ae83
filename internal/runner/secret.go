package runner

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
)

// This file finds the secret that run and up are given: a name in the store, a path, or a pipe.

// pipedFile is where a namespace keeps what has come through a pipe, since a dead engine needs its key again.
const pipedFile = "piped.conf"

// A source is where a namespace's secret is.
type source struct {
	name string
	// path is empty for a secret of the store, and for a pipe. It may lead through links, which the store follows at each read.
	path string
	// piped is nil for any other secret.
	piped []byte
}

// findSource waits for the end of a pipe, which may take as long as somebody types a password.
func findSource(secret string) (source, error) {
	if secret == "-" {
		return readPipe(os.Stdin)
	}
	if !strings.Contains(secret, "/") && !strings.HasSuffix(secret, ".conf") {
		return source{name: secret}, nil
	}
	path, err := filepath.Abs(secret)
	if err != nil {
		return source{}, err
	}
	// Such a path means something else to each process.
	isDescriptor := path == "/dev/stdin" || strings.HasPrefix(path, "/dev/fd/") || strings.HasPrefix(path, "/proc/self/")
	info, err := os.Stat(path)
	switch {
	case path == "/dev/stdin":
		return readPipe(os.Stdin)
	case err != nil && isDescriptor:
		return source{}, fault.New(fault.Missing,
			"%s is not open, since sudo closes it: pipe the file in, as in COMMAND | sudo keybridgectl run - -- PROGRAM", path)
	case err != nil:
		return source{}, fault.New(fault.Missing, "cannot open the secret: %w", err)
	case isDescriptor || info.Mode()&os.ModeNamedPipe != 0:
		pipe, err := os.Open(path)
		if err != nil {
			return source{}, fault.New(fault.Missing, "cannot open the secret: %w", err)
		}
		defer pipe.Close()
		return readPipe(pipe)
	}
	name := strings.TrimSuffix(filepath.Base(secret), ".conf")
	if !placeholder.IsName(name) {
		name = "file"
	}
	return source{name: name, path: path}, nil
}

func readPipe(pipe *os.File) (source, error) {
	text, err := io.ReadAll(io.LimitReader(pipe, store.MaxSize+1)) // The store refuses one that is too long.
	if err == nil && len(text) == 0 {
		err = errors.New("it is empty, so the command before it may have failed")
	}
	if err != nil {
		return source{}, fault.New(fault.Missing, "cannot read the secret from its pipe: %w", err)
	}
	return source{name: "pipe", piped: text}, nil
}

// storeOf returns the configuration of a store that is just the source's file or folder, or nil for the usual store.
func (n *Namespace) storeOf(s source) object {
	switch {
	case s.piped != nil:
		return object{"type": "file", "file": n.file(pipedFile)}
	case s.path != "":
		return object{"type": "file", "file": s.path}
	}
	return nil
}

// keepPiped refuses to write a key to a disk.
func (n *Namespace) keepPiped(s source) error {
	if s.piped == nil {
		return nil
	}
	var fs unix.Statfs_t
	if err := unix.Statfs(n.folder, &fs); err != nil {
		return err
	}
	if !slices.Contains([]uint32{unix.TMPFS_MAGIC, unix.RAMFS_MAGIC}, uint32(fs.Type)) {
		return fmt.Errorf("a secret from a pipe must stay in memory, and %s is on a disk: give --state-dir a folder on a tmpfs", n.folder)
	}
	return os.WriteFile(n.file(pipedFile), s.piped, 0o600)
}

// explain replaces the store's advice where the name is that of a file at hand.
func (s source) explain(err error) error {
	_, statErr := os.Stat(s.name)
	if s.path != "" || s.piped != nil || statErr != nil || fault.CodeOf(err) != fault.Missing {
		return err
	}
	return fault.New(fault.Missing, "the store has no secret %q: if you mean the one in this folder, write ./%[1]s", s.name)
}
