package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"github.com/keybridge-cni/keybridge/internal/runner/oci"
)

// reloadTimeout is long, since Docker runs each of its runtimes when it reloads.
const reloadTimeout = 30 * time.Second

// docker is a running dockerd.
type docker struct {
	api  dockerAPI
	pid  int
	args []string
	info dockerInfo
	// file is the path of its daemon.json.
	file string
}

type dockerInfo struct {
	DefaultRuntime string
	Runtimes       map[string]dockerRuntime
}

// A dockerRuntime has the same form in daemon.json and in the API. One without a path is a containerd shim.
type dockerRuntime struct {
	Path string   `json:"path"`
	Args []string `json:"runtimeArgs,omitempty"`
}

func openDocker(ctx context.Context) (*docker, error) {
	api, err := newDockerAPI()
	if err != nil {
		return nil, err
	}
	d := &docker{api: api}
	d.pid, err = api.serverPid(ctx)
	if err != nil {
		if !isInstalled("dockerd") {
			return nil, fmt.Errorf("docker %w", errAbsent)
		}
		return nil, fmt.Errorf("dockerd does not answer: start it, as with systemctl start docker, and run setup again: %w", err)
	}
	process, err := procfs.NewProc(d.pid)
	if err != nil {
		return nil, fmt.Errorf("the program behind %s does not run on this node: run setup where dockerd does", api.socket)
	}
	// podman-docker puts podman behind Docker's socket.
	if name, _ := process.Comm(); name != "dockerd" {
		return nil, fmt.Errorf("docker %w: the program behind %s is %q", errAbsent, api.socket, name)
	}
	d.args, _ = process.CmdLine()
	d.file = cmp.Or(oci.Option(d.args, "config-file"), "/etc/docker/daemon.json")
	if !filepath.IsAbs(d.file) {
		dir, _ := process.Cwd()
		d.file = filepath.Join(dir, d.file)
	}
	return d, api.get(ctx, "/info", &d.info)
}

func (d *docker) paths() (config, script string) {
	return d.file, filepath.Join(filepath.Dir(d.file), oci.AutoName)
}

// findRuntime prefers the file, which dockerd may not have read since its last change.
func (d *docker) findRuntime(_ context.Context, name string) (runtime, error) {
	file, err := readDaemonJSON(d.file)
	if err != nil {
		return runtime{}, err
	}
	known := map[string]dockerRuntime{}
	maps.Copy(known, d.info.Runtimes)
	maps.Copy(known, file.Runtimes)
	r := runtime{Name: cmp.Or(name, file.DefaultRuntime, d.info.DefaultRuntime)}
	entry := known[r.Name]
	if entry.Path == "" {
		return r, fmt.Errorf("the default runtime %q is a containerd shim or unknown, and keybridge-auto can hand containers only to "+
			"a runtime with a path: make runc the default in %s, and name the other with --runtime", r.Name, d.file)
	}
	// Docker passes the arguments through a shell, which splits them.
	r.Command = append([]string{entry.Path}, strings.Fields(strings.Join(entry.Args, " "))...)
	return r, nil
}

func (d *docker) hasKeybridge() bool {
	file, _ := readDaemonJSON(d.file) // findRuntime has reported it.
	return file.Runtimes[strictName].Path != ""
}

func (d *docker) configure(w wanted) ([]byte, error) {
	if err := d.checkEditable(w); err != nil {
		return nil, err
	}
	file, err := readDaemonJSON(d.file)
	if err != nil {
		return nil, err
	}
	_, scriptPath := d.paths()
	file.setRuntime(oci.AutoName, scriptPath)
	registered, _ := exec.LookPath(file.Runtimes[strictName].Path)
	switch {
	case w.Undone && !w.HadKeybridge:
		file.removeRuntime(strictName)
	case !w.Undone && filepath.Base(registered) != oci.ProgramName:
		file.setRuntime(strictName, w.Program)
	}
	// A reload keeps a default that the file no longer names, so even runc has to be written.
	file.setDefault(w.defaultName)
	return file.edited()
}

// checkEditable finds what would keep dockerd from starting again, or from running the script.
func (d *docker) checkEditable(w wanted) error {
	for _, flag := range []string{"default-runtime", "add-runtime"} {
		if oci.Option(d.args, flag) != "" {
			return fmt.Errorf("dockerd runs with --%s, and refuses to have that setting in its file too: "+
				"move it from Docker's unit into %s, restart Docker, and run setup again", flag, d.file)
		}
	}
	if w.Undone {
		return nil
	}
	own, _ := os.Stat(w.Program)
	its, _ := os.Stat(fmt.Sprintf("/proc/%d/root%s", d.pid, w.Program))
	if !os.SameFile(own, its) {
		return fmt.Errorf("dockerd cannot see %s, as in a snap or a container: install Docker from a package", w.Program)
	}
	return nil
}

func (d *docker) load(ctx context.Context, w wanted, changed bool) error {
	if !changed && d.has(w) {
		return nil
	}
	if err := syscall.Kill(d.pid, syscall.SIGHUP); err != nil {
		return fmt.Errorf("cannot have dockerd reload: %w", err)
	}
	for deadline := time.Now().Add(reloadTimeout); time.Now().Before(deadline); time.Sleep(200 * time.Millisecond) {
		d.info = dockerInfo{}
		if err := d.api.get(ctx, "/info", &d.info); err != nil || d.has(w) {
			return err
		}
	}
	return errors.New("dockerd has not taken up the change, as when another key of its file is wrong: see journalctl -u docker")
}

// has reports whether dockerd has reported the wanted runtimes.
func (d *docker) has(w wanted) bool {
	_, scriptPath := d.paths()
	_, hasStrict := d.info.Runtimes[strictName]
	return d.info.DefaultRuntime == w.defaultName && d.info.Runtimes[oci.AutoName].Path == scriptPath && (hasStrict || w.Undone)
}

func (d *docker) containers(ctx context.Context) ([]container, error) {
	var listed []struct{ ID string }
	if err := d.api.get(ctx, "/containers/json?all=1", &listed); err != nil {
		return nil, err
	}
	var all []container
	for _, each := range listed {
		c := container{engine: "docker"}
		err := d.api.get(ctx, "/containers/"+each.ID+"/json", &c)
		if errors.Is(err, errNotFound) {
			continue // It has been removed meanwhile.
		}
		if err != nil {
			return nil, err
		}
		c.Name = strings.TrimPrefix(c.Name, "/")
		c.Config.Annotations = c.HostConfig.Annotations
		c.OCIRuntime = c.HostConfig.Runtime
		c.isWrapped = d.isWrapper(c.OCIRuntime)
		all = append(all, c)
	}
	return all, nil
}

// isWrapper reports whether the runtime of that name is keybridge's.
func (d *docker) isWrapper(name string) bool {
	return slices.Contains([]string{oci.AutoName, oci.ProgramName}, filepath.Base(d.info.Runtimes[name].Path))
}
