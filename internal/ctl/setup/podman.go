package setup

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/BurntSushi/toml"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/runner/oci"
)

// podman reads the files of a folder in the order of their names, so setup has one of its own, and edits no other.
const (
	podmanFile   = "/etc/containers/containers.conf.d/90-keybridge-auto.conf"
	podmanScript = "/etc/containers/" + oci.AutoName
)

// podman has no daemon. Each call reads the configuration anew.
type podman struct{}

// checkInstalled also finds a setup that has lost its script, on which every podman command fails.
func (podman) checkInstalled() error {
	if !isInstalled("podman") {
		return fmt.Errorf("podman %w", errAbsent)
	}
	if _, err := os.Stat(podmanFile); err == nil && readScript(podmanScript) == nil {
		return fmt.Errorf("%s is missing or damaged: remove %s, and run setup again", podmanScript, podmanFile)
	}
	return nil
}

// run returns podman's output even after a failure.
func (podman) run(ctx context.Context, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, engineTimeout)
	defer cancel()
	output, err := exec.CommandContext(ctx, "podman", args...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return output, fmt.Errorf("podman %s fails: %s", args[0], fault.OneLine(string(exit.Stderr)+" "+exit.String()))
	}
	return output, err
}

func (p podman) findRuntime(ctx context.Context, name string) (runtime, error) {
	args := []string{"info", "--format", "{{json .Host.OCIRuntime}}"}
	if name != "" {
		args = append(args, "--runtime", name)
	}
	output, err := p.run(ctx, args...)
	if err != nil {
		return runtime{}, err
	}
	var info struct{ Name, Path string }
	if json.Unmarshal(output, &info) != nil || info.Path == "" {
		return runtime{}, errors.New("podman info does not name a runtime: use podman 4.3 or later")
	}
	return runtime{Name: info.Name, Command: []string{info.Path}}, nil
}

func (podman) paths() (config, script string) { return podmanFile, podmanScript }

// hasKeybridge is false, since an operator's own entry is in another file, and so stays anyway.
func (podman) hasKeybridge() bool { return false }

// podmanConfig has the keys of containers.conf that are about runtimes. podman knows what a runtime can do by its name alone.
type podmanConfig struct {
	Engine struct {
		Runtime string `toml:"runtime,omitempty"`
		// These lists have names, and may have the table {append = true}.
		SupportsJSON     []any               `toml:"runtime_supports_json,omitempty"`
		SupportsNoCgroup []any               `toml:"runtime_supports_nocgroup,omitempty"`
		Runtimes         map[string][]string `toml:"runtimes,omitempty"`
		Flags            map[string][]string `toml:"runtimes_flags,omitempty"`
	} `toml:"engine"`
}

// operatorsConfig returns podman's defaults with what the node's other files make of them.
func operatorsConfig() (c podmanConfig) {
	c.Engine.SupportsJSON = []any{"crun", "runc", "kata", "runsc", "youki", "krun", "ocijail"}
	c.Engine.SupportsNoCgroup = []any{"crun", "krun"}
	c.Engine.Flags = map[string][]string{}
	more, _ := filepath.Glob(filepath.Join(filepath.Dir(podmanFile), "*.conf"))
	for _, path := range append([]string{"/usr/share/containers/containers.conf", "/etc/containers/containers.conf"}, more...) {
		if path == podmanFile {
			continue
		}
		var file podmanConfig
		file.Engine.Flags = c.Engine.Flags
		_, _ = toml.DecodeFile(path, &file) // It may be missing, and podman info has failed on a wrong one.
		c.Engine.SupportsJSON = overlay(c.Engine.SupportsJSON, file.Engine.SupportsJSON)
		c.Engine.SupportsNoCgroup = overlay(c.Engine.SupportsNoCgroup, file.Engine.SupportsNoCgroup)
	}
	return c
}

// overlay returns the names that a list has after a later file's.
func overlay(earlier, later []any) []any {
	names := slices.DeleteFunc(slices.Clone(later), func(item any) bool {
		_, isName := item.(string)
		return !isName
	})
	appends := len(names) < len(later)
	if later == nil || appends {
		return append(earlier, names...)
	}
	return names
}

// configure gives keybridge-auto all that podman grants the former default, so that plain containers notice no change.
func (podman) configure(w wanted) ([]byte, error) {
	operators := operatorsConfig().Engine
	former := filepath.Base(w.Former.Name)
	var c podmanConfig
	c.Engine.Runtimes = map[string][]string{oci.AutoName: {podmanScript}}
	if !w.Undone {
		c.Engine.Runtimes[strictName] = []string{w.Program}
	}
	if w.defaultName == oci.AutoName {
		c.Engine.Runtime = oci.AutoName
	}
	if slices.Contains(operators.SupportsJSON, any(former)) {
		c.Engine.SupportsJSON = slices.Concat(operators.SupportsJSON, []any{oci.AutoName})
	}
	if slices.Contains(operators.SupportsNoCgroup, any(former)) {
		c.Engine.SupportsNoCgroup = slices.Concat(operators.SupportsNoCgroup, []any{oci.AutoName})
	}
	if flags := operators.Flags[former]; flags != nil {
		c.Engine.Flags = map[string][]string{oci.AutoName: flags}
	}
	text := bytes.NewBufferString("# keybridgectl setup has written this file, and writes it again: do not edit it.\n")
	encoder := toml.NewEncoder(text)
	encoder.Indent = ""
	err := encoder.Encode(c)
	return text.Bytes(), err
}

func (p podman) load(ctx context.Context, w wanted, changed bool) error {
	current, err := p.findRuntime(ctx, "")
	if err != nil {
		return err
	}
	// After an undo, the default is whatever the operator's files say by now.
	if isAuto := current.Name == oci.AutoName; isAuto != (w.defaultName == oci.AutoName) {
		return fmt.Errorf("podman's default runtime stays %q, since a file that it reads later says so: take runtime out of that file, "+
			"which is in %s or ~/.config/containers, or is named by CONTAINERS_CONF", current.Name, filepath.Dir(podmanFile))
	}
	if _, err := os.Stat("/run/systemd/system"); err == nil && changed {
		// The service behind podman's socket has read the files at its start. Its containers outlast it. A node may lack the unit.
		_ = exec.CommandContext(ctx, "systemctl", "try-restart", "podman.service").Run()
	}
	return nil
}

func (p podman) containers(ctx context.Context) (all []container, err error) {
	listed, err := p.run(ctx, "ps", "--all", "--quiet")
	ids := strings.Fields(string(listed))
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	// It fails if one has been removed meanwhile, and prints the others.
	output, err := p.run(ctx, append([]string{"container", "inspect"}, ids...)...)
	if json.Unmarshal(output, &all) != nil {
		return nil, errors.Join(errors.New("podman does not describe its containers"), err)
	}
	for i := range all {
		all[i].engine = "podman"
		all[i].isWrapped = strings.HasPrefix(filepath.Base(all[i].OCIRuntime), strictName)
	}
	return all, nil
}
