package doctor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/ctl/setup"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// host checks what run, up and the OCI runtime depend on.
func (d *doctor) host(ctx context.Context, dir state.Dir) {
	if namespaces := runner.Attached(dir); len(namespaces) > 0 {
		problems := errors.Join(lackingRules(ctx, namespaces), exposedResolvers(namespaces))
		d.check("namespaces", fmt.Sprintf("%d of run and up, with their rules and their own resolvers", len(namespaces)), problems)
	}
	d.containers(ctx)
	if _, err := os.Stat("/run/systemd/system"); err == nil {
		d.check("units", "no keybridge-netns@ unit fails", failedUnits(ctx))
	}
}

func (d *doctor) containers(ctx context.Context) {
	if count, err := setup.CheckContainers(ctx); count > 0 || err != nil {
		d.check("containers", fmt.Sprintf("%d, and none lacks a tunnel that it asks for", count), err)
	}
}

// Setup sets up the engines as [setup.Run] does, and then checks their containers, since those keep the runtime that they were made with.
func Setup(ctx context.Context, engine string, o setup.Options) []Result {
	d := new(doctor)
	for _, report := range setup.Run(ctx, engine, o) {
		d.subject = report.Engine
		for _, step := range report.Steps {
			d.check("setup", step, nil)
		}
		if report.Err != nil {
			d.check("setup", "", report.Err)
		}
	}
	d.subject = "node"
	if d.results == nil {
		d.check("setup", "", errors.New("neither Docker nor podman is installed: install one, and run setup again"))
	} else if !o.Undo {
		d.containers(ctx)
	}
	return d.results
}

func lackingRules(ctx context.Context, namespaces []*runner.Namespace) error {
	var problems []error
	for _, lack := range runner.Lacks(ctx, namespaces) {
		for _, part := range lack.Parts {
			problems = append(problems,
				fmt.Errorf("%s: the node has lost its %s, as when a firewall starts: run keybridgectl sync, or the agent",
					lack.Key, part))
		}
	}
	return errors.Join(problems...)
}

func exposedResolvers(namespaces []*runner.Namespace) error {
	var problems []error
	for _, n := range namespaces {
		exposed := n.Exposed()
		for _, pid := range slices.Sorted(maps.Keys(exposed)) {
			problems = append(problems, fmt.Errorf("%s: process %d can look names up around the tunnel, through %s: "+
				"give its unit the TemporaryFileSystem line of behind-vpn.service, and restart it", n.Name, pid, exposed[pid]))
		}
	}
	return errors.Join(problems...)
}

// failedUnits also finds those that are between two tries, or in a later one.
func failedUnits(ctx context.Context) error {
	output, err := exec.CommandContext(ctx, "systemctl", "show", "--all", "--property=Id,ActiveState,SubState,NRestarts",
		"keybridge-netns@*").Output()
	if err != nil {
		return fmt.Errorf("systemd does not answer: %w", err)
	}
	var problems []error
	for block := range strings.SplitSeq(string(output), "\n\n") {
		unit := map[string]string{}
		for line := range strings.Lines(block) {
			name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
			unit[name] = value
		}
		isRetrying := unit["ActiveState"] == "activating" && (unit["SubState"] != "start" || unit["NRestarts"] != "0")
		if unit["ActiveState"] == "failed" || isRetrying {
			problems = append(problems, fmt.Errorf("%s has failed, so its services do not run: %s", unit["Id"], lastWords(ctx, unit["Id"])))
		}
	}
	return errors.Join(problems...)
}

func lastWords(ctx context.Context, unit string) string {
	output, _ := exec.CommandContext(ctx, "journalctl", "--boot", "--lines=1", "--output=cat", "--identifier=keybridgectl",
		"--unit="+unit).Output()
	if words, found := strings.CutPrefix(strings.TrimSpace(string(output)), "keybridgectl: "); found {
		return words
	}
	return "see journalctl -u " + unit
}
