package file

import (
	"errors"
	"fmt"
	"hash/fnv"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
)

// This file finds a secret's files, and opens none of them.

// Limits of a secret's folder.
const (
	maxServers    = 10_000
	maxFolderSize = 32 << 20
	// maxEntries counts files of any kind, and folders.
	maxEntries = 100_000
)

// A listing is what one secret consists of.
type listing struct {
	// path is that of the secret's folder, or of its file without the suffix.
	path string
	// files are those that a tunnel is made from, and passed those that only the delegate gets.
	files, passed []file
	litter        []string
}

type file struct {
	path, field string
	isSpare     bool
}

// list calls entering with each of the secret's folders, before it lists that.
func (s *Store) list(r *reader, ref store.Ref, entering func(folder string)) (l listing, err error) {
	single, folder, err := s.forms(ref)
	if err != nil {
		return l, err
	}
	l.path = folder
	_, fileErr := r.root.Stat(single)
	info, folderErr := r.root.Stat(l.path)
	isFolder := folderErr == nil && info.IsDir()
	switch {
	case fileErr == nil && isFolder && single != l.path:
		err = fault.New(fault.Unusable, "both %q and the folder %q exist: remove one", r.full(single), r.full(l.path))
	case isFolder:
		w := walk{Store: s, reader: r, listing: &l, entering: entering}
		err = w.folder("", 0)
	case errors.Is(fileErr, syscall.ENAMETOOLONG):
		err = fault.New(fault.BadConfig,
			"there is no folder %q, and a file's name can have only %d characters before %s: shorten the name, or make that folder",
			r.full(l.path), unix.NAME_MAX-len(suffix), suffix)
	case !errors.Is(fileErr, fs.ErrNotExist):
		l.files = []file{{path: single, field: s.field}}
	case folderErr == nil:
		err = fault.New(fault.Missing, "%q is not read: a secret's file ends in %s, and its name is given without that",
			r.full(l.path), suffix)
	case !errors.Is(folderErr, fs.ErrNotExist):
		err = r.unreadable(l.path, folderErr)
	default:
		err = r.missing(single)
	}
	return l, err
}

// A walk fills the listing of a folder.
type walk struct {
	*Store
	reader   *reader
	listing  *listing
	entering func(string)
	entries  int
}

// folder lists one folder, whose name is relative to the secret's folder.
func (w *walk) folder(name string, depth int) error {
	path := filepath.Join(w.listing.path, name)
	w.entering(path)
	names, err := w.read(path)
	// A folder such as lost+found must not cost the secret its other servers.
	if err != nil && depth == 0 {
		return w.reader.unreadable(path, err)
	}
	if w.entries > maxEntries {
		return w.overLimit(maxEntries, "files")
	}
	for _, inner := range names {
		if err := w.entry(filepath.Join(name, inner), depth); err != nil {
			return err
		}
	}
	return nil
}

func (w *walk) read(path string) ([]string, error) {
	folder, err := w.reader.root.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	names, err := folder.Readdirnames(maxEntries + 1)
	if errors.Is(err, io.EOF) {
		return nil, nil
	}
	w.entries += len(names)
	slices.Sort(names)
	return names, err
}

func (w *walk) entry(name string, depth int) error {
	l := w.listing
	f := file{path: filepath.Join(l.path, name), field: asText(name)}
	role := store.RoleOf(name)
	switch {
	case store.IsHidden(filepath.Base(name)):
	case w.reader.isFolder(f.path):
		if depth < store.MaxDepth {
			return w.folder(name, depth+1)
		}
	case name == w.field || role != store.Other:
		f.isSpare = role == store.Spare && name != w.field && !slices.Contains(w.passed, name)
		l.files = append(l.files, f)
	case slices.Contains(w.passed, name):
		l.passed = append(l.passed, f)
	case depth == 0:
		l.litter = append(l.litter, f.field)
	}
	if len(l.files) > maxServers {
		return w.overLimit(maxServers, "WireGuard files")
	}
	return nil
}

func (w *walk) overLimit(limit int, what string) error {
	return fault.New(fault.Unusable, "the folder %q is over the limit of %d %s: keep only the servers that you need in it",
		w.reader.full(w.listing.path), limit, what)
}

// asText escapes a name in another encoding than UTF-8, as old archivers write them. A record could not hold it.
func asText(name string) string {
	if utf8.ValidString(name) {
		return name
	}
	return strings.Trim(strconv.Quote(name), `"`)
}

func (r *reader) isFolder(path string) bool {
	info := r.stat(path)
	return info != nil && info.IsDir()
}

// stamp changes with any of a listing's files, and with the mode of their folders.
func (r *reader) stamp(l listing) store.Stamp {
	var newest time.Time
	marks := fnv.New64a()
	for _, f := range l.files {
		info := r.stat(f.path)
		if info == nil {
			continue
		}
		stat := info.Sys().(*syscall.Stat_t)
		fmt.Fprintln(marks, f.path, stat.Dev, stat.Ino, stat.Size, stat.Ctim.Nano(), r.checkFolders(filepath.Dir(f.path)) == nil)
		if info.ModTime().After(newest) {
			newest = info.ModTime()
		}
	}
	return store.Stamp{Version: newest.UTC().Format(time.RFC3339Nano), More: strconv.FormatUint(marks.Sum64(), 16)}
}
