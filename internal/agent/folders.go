package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/keybridge-cni/keybridge/internal/state"
)

// scanInterval is for what inotify does not tell of: a state folder that is mounted over, or made anew.
const scanInterval = 10 * time.Second

// firstWatchPace keeps the start of an agent on a full node from opening every namespace at once.
const firstWatchPace = 3 * time.Millisecond

// folders turns changes in the state folder into items.
type folders struct {
	dir     state.Dir
	queue   *queue
	watcher *fsnotify.Watcher
}

func watchFolders(dir state.Dir, q *queue) (*folders, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, fmt.Errorf("cannot watch the state folder: raise the sysctl fs.inotify.max_user_instances: %w", err)
	}
	f := &folders{dir, q, watcher}
	go f.listen()
	q.Add(item{task: taskScan})
	return f, nil
}

func (f *folders) close() { _ = f.watcher.Close() }

func (f *folders) listen() {
	for {
		select {
		case event, open := <-f.watcher.Events:
			if !open {
				return
			}
			f.dispatch(event.Name)
		case <-f.watcher.Errors:
			f.watchAll() // Events have been lost.
		}
	}
}

func (f *folders) dispatch(path string) {
	root := filepath.Clean(string(f.dir))
	if filepath.Base(path) == state.RecordFile {
		path = filepath.Dir(path)
	}
	key, isAttachment := state.KeyOf(path)
	switch {
	case isAttachment && path == f.dir.Path(key):
		f.queue.Add(item{key, taskWatch})
	case path == root || filepath.Dir(path) == root:
		f.queue.Add(item{task: taskScan})
	}
}

func (f *folders) watchAll() {
	keys, _ := f.dir.All() // The scan reports it.
	for _, key := range keys {
		f.queue.Add(item{key, taskWatch})
	}
}

// scan watches the state folder and each network's, and has the attachments of a new one watched.
func (f *folders) scan() (again time.Duration, err error) {
	known := map[string]bool{}
	for _, path := range f.watcher.WatchList() {
		known[path] = true
	}
	rootErr := f.add(filepath.Clean(string(f.dir)))
	networks, listErr := f.dir.Networks()
	problems := []error{rootErr, listErr}
	for _, network := range networks {
		path := filepath.Join(string(f.dir), network)
		problems = append(problems, f.add(path))
		keys, err := f.dir.List(network)
		problems = append(problems, err)
		keys = slices.DeleteFunc(keys, func(key state.Key) bool { return known[f.dir.Path(key)] })
		for i, key := range keys {
			f.queue.AddAfter(item{key, taskWatch}, time.Duration(i)*firstWatchPace)
		}
	}
	return scanInterval, errors.Join(problems...)
}

// add watches a folder, if it is still there.
func (f *folders) add(path string) error {
	err := f.watcher.Add(path)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return fmt.Errorf("cannot watch %q: if there is no space, raise the sysctl fs.inotify.max_user_watches: %w", path, err)
}
