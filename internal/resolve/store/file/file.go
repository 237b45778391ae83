// Package file keeps secrets in a folder on the node.
package file

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

const suffix = ".conf"

// Store reads <dir>/<path>.conf as one field, or the folder <dir>/<path>/ as a field per file.
type Store struct {
	dir, path, field string
	// only, if set, is the one file or folder in dir that serves for every secret.
	only string
}

// New reads the store's configuration. A single file becomes the field with the given name.
func New(o *strictjson.Object, field string) *Store {
	if only := o.Path("file", ""); only != "" {
		return &Store{dir: filepath.Dir(only), only: filepath.Base(only), field: field}
	}
	return &Store{
		dir:   o.Path("dir", "/etc/keybridge/secrets"),
		path:  strings.TrimSuffix(store.ReadPath(o, "{namespace}/{secret}"), suffix),
		field: field,
	}
}

// Locate returns the path of the single-file form.
func (s *Store) Locate(ref store.Ref) (string, error) {
	path, err := ref.Expand(s.path, ref.Name)
	return filepath.Join(s.dir, cmp.Or(s.only, path+suffix)), err
}

// Fetch reads the secret. It follows symbolic links only while they stay inside the folder.
func (s *Store) Fetch(ctx context.Context, ref store.Ref) (store.Item, error) {
	type outcome struct {
		item store.Item
		err  error
	}
	// A read from a hung network mount cannot be interrupted, only left behind.
	done := make(chan outcome, 1)
	go func() {
		item, err := s.fetch(ref)
		done <- outcome{item, err}
	}()
	select {
	case o := <-done:
		return o.item, o.err
	case <-ctx.Done():
		return store.Item{}, fault.New(fault.TryAgain, "the folder %q did not answer in time: check its mount, or raise timeout", s.dir)
	}
}

// Probe checks that the folder opens, and that no file in it is open to others.
func (s *Store) Probe(context.Context) error {
	r, err := s.open()
	if err != nil {
		return err
	}
	defer r.root.Close()
	problems := []error{r.checkFolders(".")}
	err = fs.WalkDir(r.root.FS(), cmp.Or(s.only, "."), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			one := reader{root: r.root, fields: map[string]string{}}
			problems = append(problems, one.readFile(path, ""))
			for _, warning := range one.warnings {
				problems = append(problems, errors.New(warning))
			}
		}
		return err
	})
	return errors.Join(append(problems, err)...)
}

// Close has nothing to give up.
func (*Store) Close(context.Context) {}

func (s *Store) open() (*reader, error) {
	root, err := os.OpenRoot(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fault.New(fault.Missing, "the store's folder %q does not exist: create it, or correct store.dir", s.dir)
	} else if err != nil {
		return nil, fault.New(fault.Denied, "cannot open the store's folder: %w", err)
	}
	return &reader{root: root, fields: map[string]string{}}, nil
}

func (s *Store) fetch(ref store.Ref) (store.Item, error) {
	path, err := ref.Expand(s.path, ref.Name)
	if err != nil {
		return store.Item{}, err
	}
	r, err := s.open()
	if err != nil {
		return store.Item{}, err
	}
	defer r.root.Close()

	path, file := cmp.Or(s.only, path), cmp.Or(s.only, path+suffix)
	_, fileErr := r.root.Stat(file)
	info, folderErr := r.root.Stat(path)
	isFolder := folderErr == nil && info.IsDir()
	switch {
	case fileErr == nil && isFolder && file != path:
		err = fault.New(fault.Unusable, "both %q and the folder %q exist: remove one", r.full(file), r.full(path))
	case isFolder:
		err = r.readFolder(path)
	case errors.Is(fileErr, syscall.ENAMETOOLONG):
		err = fault.New(fault.Missing, "there is no folder %q, and a file's name can have only %d characters before %s: shorten the name, or make that folder",
			r.full(path), unix.NAME_MAX-len(suffix), suffix)
	case !errors.Is(fileErr, fs.ErrNotExist):
		err = r.readFile(file, s.field)
	case folderErr == nil:
		err = fault.New(fault.Missing, "%q is not read: a secret's file ends in %s, and its name is given without that", r.full(path), suffix)
	case !errors.Is(folderErr, fs.ErrNotExist):
		err = r.unreadable(path, folderErr)
	default:
		err = r.missing(file)
	}
	if err != nil {
		return store.Item{}, err
	}
	return store.Item{
		Secret: secret.New(r.fields), Version: versionAt(r.newest), Folder: r.folderOf(path), Unfinished: r.unfinished, Warnings: r.warnings,
	}, nil
}

func versionAt(modified time.Time) string { return modified.UTC().Format(time.RFC3339Nano) }

// A reader collects the fields of one secret.
type reader struct {
	root     *os.Root
	fields   map[string]string
	size     int
	newest   time.Time
	warnings []string
	// unfinished is a file that has been written to while it was read.
	unfinished string
}

func (r *reader) full(path string) string { return filepath.Join(r.root.Name(), path) }

func (r *reader) unreadable(path string, err error) error {
	return fault.New(fault.Denied, "cannot read %q (links must be relative and stay inside the store's folder): %w", r.full(path), err)
}

// folderOf identifies the folder that holds path.
func (r *reader) folderOf(path string) string {
	info, err := r.root.Stat(filepath.Dir(path))
	if err != nil {
		return ""
	}
	stat := info.Sys().(*syscall.Stat_t)
	return fmt.Sprint(stat.Dev, ":", stat.Ino)
}

// missing explains a secret that is not there. It is gone only from a folder that is there.
func (r *reader) missing(path string) error {
	const message = "there is no file %q: put the WireGuard file there, or correct the secret's name"
	entries, err := fs.ReadDir(r.root.FS(), filepath.Dir(path))
	if err != nil {
		return fault.New(fault.Missing, "there is no file %q, and not its folder either: mount or create that, and put the WireGuard file there", r.full(path))
	}
	if slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return !strings.HasPrefix(e.Name(), ".") }) {
		return store.Gone(message, r.full(path))
	}
	return store.GoneFrom(r.folderOf(path), message, r.full(path))
}

func (r *reader) readFolder(path string) error {
	entries, err := fs.ReadDir(r.root.FS(), path)
	if err != nil {
		return r.unreadable(path, err)
	}
	for _, entry := range entries {
		// A Kubernetes volume keeps its versions in dot folders, and editors their swap files.
		if strings.HasPrefix(entry.Name(), ".") || entry.IsDir() {
			continue
		}
		if err := r.readFile(filepath.Join(path, entry.Name()), entry.Name()); err != nil {
			return err
		}
	}
	return nil
}

func (r *reader) readFile(path, field string) error {
	// Without O_NONBLOCK a named pipe would hang the call.
	f, err := r.root.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return r.unreadable(path, err)
	}
	defer f.Close()
	info, err := f.Stat()
	switch {
	case err != nil:
		return r.unreadable(path, err)
	case !info.Mode().IsRegular():
		return fault.New(fault.Unusable, "%q is not a regular file: replace it with one", r.full(path))
	case info.Mode()&0o022 != 0:
		return fault.New(fault.Unusable, "others can write %q, and so choose where traffic goes: chmod 600 it", r.full(path))
	case info.Mode()&0o044 != 0 && len(r.warnings) == 0:
		r.warnings = append(r.warnings, fmt.Sprintf("others can read %q: chmod 600 it", r.full(path)))
	case info.Mode()&0o044 != 0 && len(r.warnings) == 1:
		r.warnings = append(r.warnings, fmt.Sprintf("others can read more files in %q: chmod 600 them", r.full(filepath.Dir(path))))
	}
	if err := r.checkFolders(filepath.Dir(path)); err != nil {
		return err
	}
	data, err := io.ReadAll(io.LimitReader(f, store.MaxSize+1))
	if err != nil {
		return r.unreadable(path, err)
	}
	if after, err := f.Stat(); isBeingWritten(f) || err == nil && after.Size() != int64(len(data)) {
		r.unfinished = r.full(path)
	}
	r.fields[field] = string(data)
	r.size += len(data)
	if info.ModTime().After(r.newest) {
		r.newest = info.ModTime()
	}
	return store.CheckLimits(len(r.fields), r.size)
}

// checkFolders refuses a folder, from path up to the store's, in which anybody can replace a file.
func (r *reader) checkFolders(path string) error {
	info, err := r.root.Stat(path)
	switch {
	case err != nil:
		return r.unreadable(path, err)
	case info.Mode()&0o002 != 0 && info.Mode()&fs.ModeSticky == 0:
		return fault.New(fault.Unusable, "others can write the folder %q, and so replace secrets: chmod 700 it", r.full(path))
	case path == ".":
		return nil
	}
	return r.checkFolders(filepath.Dir(path))
}
