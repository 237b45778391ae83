// Package setup registers keybridge's two runtimes with Docker and podman, and finds the containers that they do not reach.
//
//	keybridge       is keybridge-runc, which refuses a container without a secret
//	keybridge-auto  becomes the default, and hands such a container to the former default
package setup

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"al.essio.dev/pkg/shellescape"

	"github.com/keybridge-cni/keybridge/internal/runner/oci"
)

const strictName = "keybridge"

// Engines are the names that [Run] takes.
var Engines = []string{"docker", "podman"}

// errAbsent says that an engine is not on this node.
var errAbsent = errors.New("is not installed")

// An engine is Docker or podman, as it was when it was opened.
type engine interface {
	// paths returns those of the file that setup edits, and of the script.
	paths() (config, script string)
	// findRuntime returns the one of that name, or without a name the default.
	findRuntime(ctx context.Context, name string) (runtime, error)
	// hasKeybridge reports whether the operator has registered that runtime.
	hasKeybridge() bool
	// configure returns the content that the file needs, which is the present one if that does.
	configure(w wanted) ([]byte, error)
	// load has the engine read its file if need be, and fails unless the engine then reports the wanted runtimes.
	load(ctx context.Context, w wanted, changed bool) error
	containers(ctx context.Context) ([]container, error)
}

// wanted is how an engine is to end up.
type wanted struct {
	script
	defaultName string
}

// Options are the command's flags.
type Options struct{ DryRun, Undo bool }

// A Report is what has been done for one engine, or would be.
type Report struct {
	Engine string
	// Steps are sentences for the operator.
	Steps []string
	Err   error
}

// Run sets up the engine that is named, or without a name each that is on this node.
func Run(ctx context.Context, name string, o Options) (reports []Report) {
	for _, each := range Engines {
		if name != "" && name != each {
			continue
		}
		r := Report{Engine: each}
		e, err := open(ctx, each)
		if name == "" && errors.Is(err, errAbsent) {
			continue
		}
		r.Err = err
		if err == nil {
			r.Steps, r.Err = setUp(ctx, e, o)
		}
		reports = append(reports, r)
	}
	return reports
}

func open(ctx context.Context, name string) (engine, error) {
	if name == "docker" {
		return openDocker(ctx)
	}
	return podman{}, podman{}.checkInstalled()
}

func setUp(ctx context.Context, e engine, o Options) (steps []string, err error) {
	_, scriptPath := e.paths()
	present := readScript(scriptPath)
	current, err := e.findRuntime(ctx, "")
	if err != nil {
		return nil, err
	}
	var w wanted
	switch {
	case !o.Undo:
		w, err = planSetup(ctx, e, present, current)
	case present == nil:
		return []string{"setup has not been run, so there is nothing to undo"}, nil
	default:
		w = planUndo(*present, current, scriptPath)
	}
	if err != nil {
		return nil, err
	}
	files, err := filesFor(e, w)
	if err != nil {
		return nil, err
	}
	if !o.DryRun {
		if err := apply(ctx, e, w, files); err != nil {
			return nil, err
		}
	}
	return describe(w, files, o.DryRun), nil
}

func planSetup(ctx context.Context, e engine, present *script, current runtime) (w wanted, err error) {
	w.defaultName = oci.AutoName
	w.Former = current
	w.HadKeybridge = e.hasKeybridge()
	if present != nil && !present.Undone {
		w.HadKeybridge = present.HadKeybridge
	}
	w.Program, err = findProgram()
	if err != nil {
		return w, err
	}
	_, scriptPath := e.paths()
	switch current.program() {
	case oci.AutoName:
		if present == nil {
			return w, fmt.Errorf("the default runtime is %s, and %s is missing or damaged, so the former default is unknown: "+
				"make that the default again, and run setup once more", oci.AutoName, scriptPath)
		}
		// The operator may have given the former default another path or other arguments since.
		w.Former, err = e.findRuntime(ctx, present.Former.Name)
		if err != nil || w.Former.program() == oci.ProgramName {
			w.Former, err = present.Former, nil
		}
	case oci.ProgramName:
		// An operator whose default runtime refuses plain containers, or forces a tunnel on them, keeps that.
		var runsPlain bool
		w.Former.Command, runsPlain, err = oci.PlainRuntime()
		if !runsPlain {
			w.defaultName = current.Name
		}
	}
	if err != nil || present == nil || slices.Equal(present.Former.Command, w.Former.Command) {
		return w, err
	}
	// One runtime cannot stop what another has started.
	if running := runningWith(scriptPath); len(running) > 0 {
		return w, fmt.Errorf("keybridge-auto would change from %s to %s, and these containers still run on the first: %s. "+
			"Stop them, and run setup again",
			shellescape.QuoteCommand(present.Former.Command), shellescape.QuoteCommand(w.Former.Command), namesOf(running))
	}
	return w, nil
}

func planUndo(present script, current runtime, scriptPath string) wanted {
	w := wanted{script: present, defaultName: current.Name}
	w.Undone = true
	if current.Name == oci.AutoName || current.Name == strictName && !present.HadKeybridge {
		w.defaultName = present.Former.Name
	}
	if !slices.ContainsFunc(runningWith(scriptPath), oci.Running.HasTunnel) {
		w.Program = ""
	}
	return w
}

// findProgram returns the path of keybridge-runc.
func findProgram() (string, error) {
	self, _ := os.Executable()
	for _, name := range []string{filepath.Join(filepath.Dir(self), oci.ProgramName), oci.ProgramName} {
		if path, err := exec.LookPath(name); err == nil {
			return filepath.Abs(path)
		}
	}
	return "", errors.New("keybridge-runc is neither beside this program nor on the PATH: install keybridge again")
}

func isInstalled(program string) bool {
	_, err := exec.LookPath(program)
	return err == nil
}

func runningWith(runtimePath string) []oci.Running {
	return slices.DeleteFunc(oci.AllRunning(), func(c oci.Running) bool { return c.Runtime != runtimePath })
}

func namesOf(containers []oci.Running) string {
	var names []string
	for _, c := range containers {
		names = append(names, c.Name)
	}
	return strings.Join(names, ", ")
}

func describe(w wanted, f files, isDryRun bool) (steps []string) {
	wrote, is := "wrote", "is"
	if isDryRun {
		wrote, is = "would write", "would be"
	}
	for _, each := range []file{f.script, f.config} {
		if each.changes() {
			steps = append(steps, wrote+" "+each.path)
		}
	}
	if steps == nil {
		steps = []string{"no file needs a change"}
	}
	outcome := fmt.Sprintf("the default runtime %s %s", is, w.defaultName)
	switch {
	case w.Undone:
		outcome += "; keybridge-auto stays for the containers that were made with it, and refuses those that ask for a tunnel"
	case w.defaultName == oci.AutoName:
		outcome += ", which hands a container without a keybridge annotation to " + shellescape.QuoteCommand(w.Former.Command)
	default:
		outcome += ", as before, since runtime.json lets no container run without a tunnel"
	}
	return append(steps, outcome)
}
