// Package file keeps secrets in a folder on the node.
package file

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

const suffix = ".conf"

// Store reads <dir>/<path>.conf as one field, or the folder <dir>/<path>/ as a field per file that is asked for.
type Store struct {
	dir, path, field string
	// given is the path of only as it was configured. It may lead through links, and dir and only then say where to.
	given string
	// only, if set, is the one file or folder in dir that serves for every secret.
	only string
	// passed names the files of a folder that are read beside field and the WireGuard files.
	passed []string
}

// New reads the store's configuration. A single file becomes the field with the given name.
func New(o *strictjson.Object, field string, passed ...string) *Store {
	if only := o.Path("file", ""); only != "" {
		return Only(only, field, passed...)
	}
	return &Store{
		dir:    o.Path("dir", "/etc/keybridge/secrets"),
		path:   strings.TrimSuffix(store.ReadPath(o, "{namespace}/{secret}"), suffix),
		field:  field,
		passed: passed,
	}
}

// Only returns the store in which one file or folder serves for every secret.
func Only(path, field string, passed ...string) *Store {
	return &Store{dir: filepath.Dir(path), only: filepath.Base(path), given: path, field: field, passed: passed}
}

// followLinks returns the store as the links on its given path are now. A link whose target is missing counts as that target.
func (s *Store) followLinks() *Store {
	const mostLinks = 40
	if s.given == "" {
		return s
	}
	path := s.given
	for range mostLinks {
		folder, err := filepath.EvalSymlinks(filepath.Dir(path))
		if err != nil {
			break
		}
		path = filepath.Join(folder, filepath.Base(path))
		target, err := os.Readlink(path)
		if err != nil || isOpenToAll(folder) {
			break // Reading the link says what is wrong with that folder.
		}
		path = filepath.Clean(target)
		if !filepath.IsAbs(target) {
			path = filepath.Join(folder, target)
		}
	}
	followed := *s
	followed.dir, followed.only = filepath.Dir(path), filepath.Base(path)
	return &followed
}

func isOpenToAll(folder string) bool {
	info, err := os.Stat(folder)
	return err != nil || anybodyCanReplace(info.Mode())
}

func anybodyCanReplace(folder fs.FileMode) bool {
	return folder&0o002 != 0 && folder&fs.ModeSticky == 0
}

// Locate returns the path of the single-file form.
func (s *Store) Locate(ref store.Ref) (string, error) {
	single, _, err := s.forms(ref)
	return filepath.Join(s.dir, single), err
}

// forms returns where in the store's folder a secret is if it is a single file, and where if it is a folder.
func (s *Store) forms(ref store.Ref) (single, folder string, err error) {
	path, err := ref.Expand(s.path, ref.Name)
	return cmp.Or(s.only, path+suffix), cmp.Or(s.only, path), err
}

// Fetch reads the secret. Inside the store's folder, it follows symbolic links only while they stay there.
func (s *Store) Fetch(ctx context.Context, ref store.Ref) (store.Item, error) {
	return s.await(ctx, func(s *Store, r *reader) (store.Item, error) { return s.fetch(r, ref) })
}

// Describe opens none of the secret's files.
func (s *Store) Describe(ctx context.Context, ref store.Ref) (store.Item, error) {
	return s.await(ctx, func(s *Store, r *reader) (store.Item, error) {
		item, _, err := s.describe(r, ref)
		return item, err
	})
}

// Missing says why a secret is not there, if it is not. It lists no folder of servers.
func (s *Store) Missing(ctx context.Context, ref store.Ref) error {
	_, err := s.await(ctx, func(s *Store, r *reader) (store.Item, error) {
		single, folder, err := s.forms(ref)
		if err == nil && r.stat(single) == nil && r.stat(folder) == nil {
			err = r.missing(single)
		}
		return store.Item{}, err
	})
	if fault.CodeOf(err) != fault.Missing {
		return nil
	}
	return err
}

// await leaves f behind when ctx ends, since a read from a hung network mount cannot be interrupted.
func (s *Store) await(ctx context.Context, f func(*Store, *reader) (store.Item, error)) (store.Item, error) {
	var item store.Item // It is read only after f has returned.
	done := make(chan error, 1)
	go func() {
		followed := s.followLinks()
		r, err := followed.open()
		if err == nil {
			item, err = f(followed, r)
			r.close()
		}
		done <- err
	}()
	select {
	case err := <-done:
		return item, err
	case <-ctx.Done():
		return store.Item{}, fault.New(fault.TryAgain, "the folder %q did not answer in time: check its mount, or raise timeout", s.dir)
	}
}

// Probe checks that the folder opens, and that no file in it is open to others.
func (s *Store) Probe(context.Context) error {
	s = s.followLinks()
	r, err := s.open()
	if err != nil {
		return err
	}
	defer r.close()
	problems := []error{r.checkFolders(".")}
	err = fs.WalkDir(r.root.FS(), cmp.Or(s.only, "."), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && s.isRead(path) {
			one := newReader(r.root)
			defer one.leaveFolder()
			problems = append(problems, one.readFile(path, ""))
			for _, warning := range one.warnings {
				problems = append(problems, errors.New(warning))
			}
		}
		return err
	})
	return errors.Join(append(problems, err)...)
}

// isRead reports whether a file could be part of a secret.
func (s *Store) isRead(path string) bool {
	name := filepath.Base(path)
	return path == s.only || name == s.field || slices.Contains(s.passed, name) || store.RoleOf(name) != store.Other
}

// Close has nothing to give up.
func (*Store) Close(context.Context) {}

func (s *Store) open() (*reader, error) {
	root, err := os.OpenRoot(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fault.New(fault.Missing, "the store's folder %q does not exist: create it, or correct store.dir", s.dir)
	}
	if err != nil {
		return nil, fault.New(fault.Denied, "cannot open the store's folder: %w", err)
	}
	return newReader(root), nil
}

// describe returns all of an item but its content.
func (s *Store) describe(r *reader, ref store.Ref) (store.Item, listing, error) {
	l, err := s.list(r, ref, func(string) {})
	if err != nil {
		return store.Item{}, l, err
	}
	stamp := r.stamp(l)
	return store.Item{Version: stamp.Version, Mark: stamp.More, Folder: r.foldersAbove(l.path), Litter: l.litter}, l, nil
}

func (s *Store) fetch(r *reader, ref store.Ref) (store.Item, error) {
	item, l, err := s.describe(r, ref)
	if err != nil {
		return store.Item{}, err
	}
	item.Unread = map[string]error{}
	for _, f := range slices.Concat(l.files, l.passed) {
		err := r.readFile(f.path, f.field)
		if r.size > maxFolderSize {
			return store.Item{}, fault.New(fault.Unusable,
				"the WireGuard files in %q are over the limit of %d bytes together: keep fewer there", r.full(l.path), maxFolderSize)
		}
		if err != nil && !f.isSpare {
			return store.Item{}, err
		}
		if err != nil {
			item.Unread[f.field] = err
		}
	}
	item.Secret = secret.New(r.fields)
	item.Unfinished = r.unfinished
	item.Warnings = r.warnings
	return item, nil
}
