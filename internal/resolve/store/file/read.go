package file

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
)

// A reader collects the fields of one secret.
type reader struct {
	root     *os.Root
	fields   map[string]string
	size     int
	warnings []string
	// unfinished is a file that has been written to while it was read.
	unfinished string
	// seen has what each path has led to, or nil.
	seen map[string]fs.FileInfo
	// near is the folder at nearPath, of the last file. It may be nil.
	near     *os.Root
	nearPath string
}

func (r *reader) close() {
	r.leaveFolder()
	_ = r.root.Close()
}

func (r *reader) leaveFolder() {
	if r.near != nil {
		_ = r.near.Close()
	}
}

// at calls f from a file's own folder, since a root opens each folder on the way again. If that fails, it uses the store's root.
func at[T any](r *reader, path string, f func(root *os.Root, name string) (T, error)) (T, error) {
	if folder := filepath.Dir(path); folder != r.nearPath {
		r.leaveFolder()
		r.near, _ = r.root.OpenRoot(folder) // The call on the store's root reports the error.
		r.nearPath = folder
	}
	if r.near != nil {
		if value, err := f(r.near, filepath.Base(path)); err == nil {
			return value, nil
		}
	}
	return f(r.root, path)
}

func newReader(root *os.Root) *reader {
	return &reader{root: root, fields: map[string]string{}, seen: map[string]fs.FileInfo{}}
}

// stat returns nil for what cannot be reached. Reading it says why.
func (r *reader) stat(path string) fs.FileInfo {
	info, known := r.seen[path]
	if !known {
		info, _ = at(r, path, (*os.Root).Stat)
		r.seen[path] = info
	}
	return info
}

func (r *reader) full(path string) string { return filepath.Join(r.root.Name(), path) }

func (r *reader) unreadable(path string, err error) error {
	return fault.New(fault.Denied, "cannot read %q (links must be relative and stay inside the store's folder): %w", r.full(path), err)
}

// identify returns what distinguishes a folder from another that comes to stand in its place.
func (r *reader) identify(folder string) string {
	info := r.stat(folder)
	if info == nil {
		return ""
	}
	stat := info.Sys().(*syscall.Stat_t)
	return fmt.Sprint(stat.Dev, ":", stat.Ino)
}

// foldersAbove identifies each folder from the store's own down to the one that holds path.
func (r *reader) foldersAbove(path string) string {
	folder := filepath.Dir(path)
	if folder == "." {
		return r.identify(folder)
	}
	return r.foldersAbove(folder) + " " + r.identify(folder)
}

// missing explains a secret that is not there. It is gone from the nearest folder above it that is there.
func (r *reader) missing(path string) error {
	message := "there is no file %q: put the WireGuard file there, or correct the secret's name"
	folder := filepath.Dir(path)
	entries, err := fs.ReadDir(r.root.FS(), folder)
	for errors.Is(err, fs.ErrNotExist) && folder != "." && !r.isLink(folder) {
		message = "there is no file %q, and its folder is missing too: mount or create that, and put the WireGuard file there"
		folder = filepath.Dir(folder)
		entries, err = fs.ReadDir(r.root.FS(), folder)
	}
	if err != nil {
		return fault.New(fault.Missing, "there is no file %q, since its folder leads nowhere: mount or create that", r.full(path))
	}
	if slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return !strings.HasPrefix(e.Name(), ".") }) {
		return store.Gone(message, r.full(path))
	}
	return store.GoneFrom(r.identify(folder), message, r.full(path))
}

// isLink is also true of one whose target is away, which may be on a volume that is not mounted.
func (r *reader) isLink(path string) bool {
	_, err := r.root.Readlink(path)
	return err == nil
}

func (r *reader) readFile(path, field string) error {
	// Without O_NONBLOCK a named pipe would hang the call.
	f, err := at(r, path, func(root *os.Root, name string) (*os.File, error) {
		return root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	})
	if err != nil {
		return r.unreadable(path, err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return r.unreadable(path, err)
	}
	if err := r.checkFile(path, info); err != nil {
		return err
	}
	data, err := io.ReadAll(io.LimitReader(f, store.MaxSize))
	if err != nil {
		return r.unreadable(path, err)
	}
	after, err := f.Stat()
	hasGrown := err == nil && after.Size() != int64(len(data))
	if hasGrown || isBeingWritten(f) {
		r.unfinished = r.full(path)
	}
	r.fields[field] = string(data)
	r.size += len(data)
	return nil
}

func (r *reader) checkFile(path string, info fs.FileInfo) error {
	switch {
	case !info.Mode().IsRegular():
		return fault.New(fault.Unusable, "%q is not a regular file: replace it with one", r.full(path))
	case info.Size() > store.MaxSize:
		return fault.New(fault.Unusable, "%q is over the limit of %d bytes: keep only what the network needs in it",
			r.full(path), store.MaxSize)
	case info.Mode()&0o044 != 0 && len(r.warnings) == 0:
		r.warnings = append(r.warnings, fmt.Sprintf("others can read %q: chmod 600 it", r.full(path)))
	case info.Mode()&0o044 != 0 && len(r.warnings) == 1:
		r.warnings = append(r.warnings, fmt.Sprintf("others can read more files in %q: chmod 600 them", r.full(filepath.Dir(path))))
	}
	return cmp.Or(CheckMode(r.full(path), info.Mode()), r.checkFolders(filepath.Dir(path)))
}

// CheckMode refuses a secret's file that others can write.
func CheckMode(path string, mode fs.FileMode) error {
	if mode&0o022 == 0 {
		return nil
	}
	return fault.New(fault.Unusable,
		"others can write %q, and so choose where traffic goes: chmod 600 it, or chmod -R go= its folder", path)
}

// checkFolders refuses a folder, from path up to the store's, in which anybody can replace a file.
func (r *reader) checkFolders(path string) error {
	info := r.stat(path)
	switch {
	case info == nil:
		return r.unreadable(path, fs.ErrNotExist)
	case anybodyCanReplace(info.Mode()):
		return fault.New(fault.Unusable, "others can write the folder %q, and so replace secrets: chmod 700 it", r.full(path))
	case path == ".":
		return nil
	}
	return r.checkFolders(filepath.Dir(path))
}
