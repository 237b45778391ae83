package setup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/google/renameio/v2"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// A file is one that setup writes. before is nil where there is none yet.
type file struct {
	path          string
	mode          fs.FileMode
	before, after []byte
}

type files struct{ script, config file }

func (f file) changes() bool { return !bytes.Equal(f.before, f.after) }

// readIfThere returns nil for a file that is missing.
func readIfThere(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
}

func filesFor(e engine, w wanted) (f files, err error) {
	f.config.path, f.script.path = e.paths()
	f.config.mode, f.script.mode = 0o644, 0o755
	var problems [4]error
	f.script.before, problems[0] = readIfThere(f.script.path)
	f.script.after, problems[1] = w.render()
	f.config.before, problems[2] = readIfThere(f.config.path)
	f.config.after, problems[3] = e.configure(w)
	return f, errors.Join(problems[:]...)
}

// write replaces the file at once, or for nil removes it. The owner and the mode stay, and so does a link that leads to it.
func (f file) write(content []byte) error {
	if !f.changes() {
		return nil
	}
	if content == nil {
		return os.Remove(f.path)
	}
	path, err := filepath.EvalSymlinks(f.path)
	if err != nil {
		path = f.path
	}
	if err := makeFolder(filepath.Dir(path)); err != nil {
		return err
	}
	old, _ := os.Stat(path)
	err = renameio.WriteFile(path, content, f.mode, renameio.IgnoreUmask(), renameio.WithTempDir(filepath.Dir(path)))
	if err != nil || old == nil {
		return err
	}
	owner := old.Sys().(*syscall.Stat_t)
	return os.Chown(path, int(owner.Uid), int(owner.Gid))
}

// makeFolder ignores the umask, since every user's podman fails on a folder of its configuration that it cannot read.
func makeFolder(path string) error {
	defer syscall.Umask(syscall.Umask(0o022))
	return os.MkdirAll(path, 0o755)
}

// apply writes the files and has the engine take them. If it does not, the configuration is put back, so that the engine can still start.
func apply(ctx context.Context, e engine, w wanted, f files) error {
	if err := f.script.write(f.script.after); err != nil {
		return err
	}
	if output, err := exec.CommandContext(ctx, f.script.path, "--version").CombinedOutput(); err != nil && !w.Undone {
		err = fmt.Errorf("%s does not run, so the engine is left as it was: %w: %s", f.script.path, err, fault.OneLine(string(output)))
		return errors.Join(err, f.script.write(f.script.before))
	}
	err := f.config.write(f.config.after)
	if err == nil {
		err = e.load(ctx, w, f.config.changes())
	}
	if err == nil {
		return nil
	}
	// A busy engine may yet take the runtime up, so a new script stays as a stub.
	if f.script.before == nil {
		f.script.before, _ = script{Former: w.Former, Undone: true}.render()
	}
	if failure := errors.Join(f.config.write(f.config.before), f.script.write(f.script.before)); failure != nil {
		return errors.Join(err, failure)
	}
	return fmt.Errorf("%w. %s is as it was", err, f.config.path)
}
