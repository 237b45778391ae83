package setup

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"al.essio.dev/pkg/shellescape"

	"github.com/prometheus/procfs"

	"github.com/keybridge-cni/keybridge/internal/rootless"
	"github.com/keybridge-cni/keybridge/internal/runner/oci"
	"github.com/keybridge-cni/keybridge/internal/settings"
)

// This file is the check that setup and doctor share. It asks the engines, which alone know of labels and of stopped containers.

// A container is one as an engine's inspect describes it.
type container struct {
	Name       string
	OCIRuntime string
	State      struct{ Pid int }
	// IsInfra and IsService are set for the containers that podman makes for a pod.
	IsInfra, IsService bool
	Config             struct {
		Annotations, Labels map[string]string
		Env, Cmd            []string
		// CreateCommand is podman's command line, which a clone inherits.
		CreateCommand []string
	}
	// HostConfig is where Docker has the runtime and the annotations.
	HostConfig struct {
		Runtime     string
		Annotations map[string]string
	}

	engine string
	// isWrapped is set where the runtime is one of keybridge's.
	isWrapped bool
}

// CheckContainers returns the number of this node's containers, and what is wrong with them.
// It asks only an engine that is in use, so that it starts none.
func CheckContainers(ctx context.Context) (count int, err error) {
	running := oci.AllRunning()
	known, err := askEngines(ctx, running)
	problems := []error{err}
	count = len(running)
	for _, c := range known {
		i := slices.IndexFunc(running, func(r oci.Running) bool { return r.Pid == c.State.Pid })
		if i < 0 {
			count++
		} else if running[i].HasTunnel() {
			problems = append(problems, running[i].CheckNetAdmin())
			continue
		}
		problem := c.check()
		problems = append(problems, problem)
		if problem != nil && i >= 0 {
			running = slices.Delete(running, i, i+1)
		}
	}
	for _, r := range running {
		problems = append(problems, r.Check())
	}
	return count, errors.Join(problems...)
}

func askEngines(ctx context.Context, running []oci.Running) (all []container, err error) {
	var problems []error
	if !rootless.Applies() && dockerdRuns() {
		// It may be another user's or a container's, and then has another socket.
		if d, err := openDocker(ctx); err == nil {
			all, err = d.containers(ctx)
			problems = append(problems, err, d.checkDefault())
		}
	}
	_, notSetUp := os.Stat(podmanScript)
	isSetUp := notSetUp == nil && !rootless.Applies()
	if isInstalled("podman") && (isSetUp || slices.ContainsFunc(running, oci.Running.IsPodmans)) {
		some, err := podman{}.containers(ctx)
		all = append(all, some...)
		problems = append(problems, err)
	}
	return all, errors.Join(problems...)
}

func dockerdRuns() bool {
	processes, _ := procfs.AllProcs()
	return slices.ContainsFunc(processes, func(p procfs.Proc) bool {
		name, _ := p.Comm()
		return name == "dockerd"
	})
}

// checkDefault finds that another program has replaced daemon.json since setup. Under podman, the hook refuses such containers.
func (d *docker) checkDefault() error {
	_, path := d.paths()
	if s := readScript(path); s == nil || s.Undone || d.isWrapper(d.info.DefaultRuntime) {
		return nil
	}
	return fmt.Errorf("the default runtime of Docker has become %q, which runs a container with a keybridge annotation in clear: "+
		"run keybridgectl setup docker", d.info.DefaultRuntime)
}

// check is for a container that is not in a tunnel now.
func (c container) check() error {
	outcome := "runs in clear"
	if c.State.Pid == 0 {
		outcome = "would get no tunnel"
	}
	if oci.AsksForTunnel(c.Config.Annotations, c.Config.Env) {
		if c.isWrapped {
			return nil
		}
		return fmt.Errorf("%s asks for a tunnel, and %s with its runtime %q. After keybridgectl setup, and without --runtime, %s",
			c.Name, outcome, c.OCIRuntime, c.remake())
	}
	for _, label := range slices.Sorted(maps.Keys(c.Config.Labels)) {
		if settings.IsAnnotation(label) {
			return fmt.Errorf("%s has %.64q as a label, which no runtime sees, so it %s. Make that an annotation, and %s",
				c.Name, label, outcome, c.remake())
		}
	}
	if !c.IsInfra && !c.IsService && c.hasLostAnnotation() {
		return fmt.Errorf("%s is a clone, and podman has left its keybridge annotations out, so it %s. "+
			"Run podman rm -f %s, and make it with podman run or podman create", c.Name, outcome, shellescape.Quote(c.Name))
	}
	return nil
}

// hasLostAnnotation reports whether the command that made the container gives one of keybridge's.
func (c container) hasLostAnnotation() bool {
	args := c.Config.CreateCommand
	// The container's own command comes last, and may call podman too.
	if own := len(args) - len(c.Config.Cmd); own >= 0 && slices.Equal(args[own:], c.Config.Cmd) {
		args = args[:own]
	}
	for i, arg := range args {
		annotation, isJoined := strings.CutPrefix(arg, "--annotation=")
		key, _, _ := strings.Cut(annotation, "=")
		if (isJoined || i > 0 && args[i-1] == "--annotation") && settings.IsAnnotation(key) {
			return true
		}
	}
	return false
}

// remake says how to make the container anew. It does not quote the container's own command line, which may have a password.
func (c container) remake() string {
	labels := c.Config.Labels
	if unit := labels["PODMAN_SYSTEMD_UNIT"]; unit != "" {
		return "make it anew: systemctl daemon-reload && systemctl restart " + shellescape.Quote(unit)
	}
	service := labels["com.docker.compose.service"]
	if service == "" {
		return fmt.Sprintf("make it anew: %s rm -f %s, and then the command that made it", c.engine, shellescape.Quote(c.Name))
	}
	command := []string{c.engine, "compose", "-p", labels["com.docker.compose.project"]}
	for file := range strings.FieldsFuncSeq(labels["com.docker.compose.project.config_files"], func(r rune) bool { return r == ',' }) {
		command = append(command, "-f", file)
	}
	return "make it anew: " + shellescape.QuoteCommand(append(command, "up", "-d", "--force-recreate", service))
}
