package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/keybridge-cni/keybridge/internal/state"
)

// scanInterval is for what inotify does not report: a state folder that is mounted over, or made anew.
const scanInterval = 10 * time.Second

// scanPace keeps the start of an agent on a full node from opening every namespace at once.
const scanPace = 3 * time.Millisecond

// folders turns changes in the state folder into events.
type folders struct {
	agent     *Agent
	root      string
	watcher   *fsnotify.Watcher
	needsScan signal
}

func (a *Agent) watchFolders() (*folders, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, fmt.Errorf("cannot watch the state folder: raise the sysctl fs.inotify.max_user_instances: %w", err)
	}
	return &folders{a, filepath.Clean(string(a.Dir)), watcher, newSignal()}, nil
}

func (f *folders) close() { _ = f.watcher.Close() }

func (f *folders) listen(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case event := <-f.watcher.Events:
			f.dispatch(ctx, event.Name)
		case <-f.watcher.Errors: // Events have been lost.
			keys, _ := f.agent.Dir.All() // The scan reports it.
			for _, key := range keys {
				f.dispatch(ctx, f.agent.Dir.Path(key))
			}
		}
	}
}

func (f *folders) dispatch(ctx context.Context, path string) {
	if filepath.Base(path) == state.RecordFile {
		path = filepath.Dir(path)
	}
	key, isAttachment := state.KeyOf(path)
	switch {
	case isAttachment && path == f.agent.Dir.Path(key):
		if err := f.follow(ctx, key); err != nil {
			f.needsScan.raise() // The scan reports it, and tries again.
		}
	case path == f.root || filepath.Dir(path) == f.root:
		f.needsScan.raise()
	}
}

// follow watches an attachment's folder before its controller reads the record, so that no later change is missed.
func (f *folders) follow(ctx context.Context, key state.Key) error {
	err := f.add(f.agent.Dir.Path(key))
	f.agent.post(ctx, key, func(e *events) { e.recordChanged = true })
	return err
}

func (f *folders) keepScanning(ctx context.Context) {
	f.agent.repeat(ctx, taskScan, f.scan, func(retry time.Duration) { f.needsScan.await(ctx, min(retry, scanInterval)) })
}

// scan watches the state folder and each network's, and follows each attachment that is new.
func (f *folders) scan(ctx context.Context) error {
	isKnown := map[string]bool{}
	for _, path := range f.watcher.WatchList() {
		isKnown[path] = true
	}
	rootErr := f.add(f.root)
	networks, listErr := f.agent.Dir.Networks()
	problems := []error{rootErr, listErr}
	for _, network := range networks {
		problems = append(problems, f.add(filepath.Join(f.root, network)))
		keys, err := f.agent.Dir.List(network)
		problems = append(problems, err)
		for _, key := range keys {
			if !isKnown[f.agent.Dir.Path(key)] && ctx.Err() == nil {
				problems = append(problems, f.follow(ctx, key))
				sleep(ctx, scanPace)
			}
		}
	}
	return cmp.Or(problems...)
}

// add watches a folder, if it is still there.
func (f *folders) add(path string) error {
	err := f.watcher.Add(path)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return fmt.Errorf("cannot watch %q: if there is no space, raise the sysctl fs.inotify.max_user_watches: %w", path, err)
}
