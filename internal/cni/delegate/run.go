package delegate

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// ErrNoAnswer marks a delegate that is missing or hung, as opposed to one that said no.
var ErrNoAnswer = errors.New("no answer")

// Runner runs one [Call] under the different verbs.
type Runner struct {
	*Call
	// Path is CNI_PATH.
	Path                string
	ContainerID, IfName string
	// Timeout bounds each run.
	Timeout time.Duration
	// Inherit goes to the delegate and its children, so that it stays open as long as any of them runs.
	Inherit *os.File
	Log     *slog.Logger
}

// Find checks that the delegate and its IPAM plugin are installed.
func (r Runner) Find() error {
	_, err := r.find(r.Type)
	if err == nil && r.IPAM != "" {
		_, err = r.find(r.IPAM)
	}
	return err
}

// Add makes the interface. secrets go into runtimeConfig, for this one run.
func (r Runner) Add(ctx context.Context, netns string, secrets map[string]secret.Value) (*current.Result, error) {
	path, err := r.find(r.Type)
	if err != nil {
		return nil, err
	}
	stdin := encode(r.withSecrets(secrets).Config)
	result, err := invoke.ExecPluginWithResult(ctx, path, stdin, r.env("ADD", netns), &process{Runner: r, secrets: secrets})
	if err == nil {
		upgraded, err := Upgrade(result)
		return upgraded, failed(r.Type, "ADD", err)
	}
	older, cures := r.older(ctx, "ADD", err)
	if !cures {
		return nil, failed(r.Type, "ADD", err)
	}
	// If it was the IPAM plugin that refused, the interface has been made.
	if err := older.Del(ctx, netns, nil); err != nil {
		return nil, err
	}
	return older.Add(ctx, netns, secrets)
}

func (c *Call) withSecrets(secrets map[string]secret.Value) *Call {
	if len(secrets) == 0 {
		return c
	}
	revealed := map[string]string{}
	for name, value := range secrets {
		revealed[name] = value.Reveal()
	}
	return c.withRuntime(object{secretsKey: encode(revealed)})
}

// Del removes the interface and frees its lease. netns and result may be empty.
func (r Runner) Del(ctx context.Context, netns string, result *current.Result) error {
	return r.run(ctx, r.Type, "DEL", netns, result)
}

// Check verifies the interface against result.
func (r Runner) Check(ctx context.Context, netns string, result *current.Result) error {
	return r.run(ctx, r.Type, "CHECK", netns, result)
}

// Status asks whether the delegate can attach.
func (r Runner) Status(ctx context.Context) error { return r.run(ctx, r.Type, "STATUS", "", nil) }

// GC lets the delegate drop whatever is not in valid. bridge does not pass GC on, so its IPAM
// plugin gets the call too.
func (r Runner) GC(ctx context.Context, valid []types.GCAttachment) error {
	r.Call = r.with(object{"cni.dev/valid-attachments": encode(valid), "cni.dev/attachments": encode(valid)})
	err := r.run(ctx, r.Type, "GC", "", nil)
	if r.IPAM != "" {
		err = errors.Join(err, r.run(ctx, r.IPAM, "GC", "", nil))
	}
	return err
}

// run calls a plugin with a verb that has no result. It skips a verb that the plugin is too old for.
func (r Runner) run(ctx context.Context, plugin, verb, netns string, result *current.Result) error {
	path, err := r.find(plugin)
	if err != nil {
		return err
	}
	err = invoke.ExecPluginWithoutResult(ctx, path, r.stdin(result), r.env(verb, netns), &process{Runner: r})
	older, ok := r.older(ctx, verb, err)
	switch {
	case !ok:
		return failed(plugin, verb, err)
	case since[verb] != "" && !atLeast(older.version(), since[verb]):
		r.Log.Info("the delegate is too old for this verb", "plugin", plugin, "version", older.version())
		return nil
	}
	return older.run(ctx, plugin, verb, netns, result)
}

func (r Runner) find(plugin string) (string, error) {
	path, err := invoke.FindInPath(plugin, filepath.SplitList(r.Path))
	if err != nil {
		return "", fault.New(fault.BadConfig,
			"%w from the plugin %q, which is not in CNI_PATH (%q): install it there, or correct the delegate", ErrNoAnswer, plugin, r.Path)
	}
	return path, nil
}

func (r Runner) env(verb, netns string) *invoke.Args {
	return &invoke.Args{Command: verb, ContainerID: r.ContainerID, IfName: r.IfName, NetNS: netns, PluginArgsStr: r.Args, Path: r.Path}
}

// stdin returns the configuration, with result in the version that the delegate is spoken to in.
func (r Runner) stdin(result *current.Result) []byte {
	if result == nil {
		return encode(r.Config)
	}
	converted, err := result.GetAsVersion(r.version())
	if err != nil {
		return encode(r.Config)
	}
	return encode(overlay(r.Config, object{"prevResult": encode(converted)}))
}

// failed names the plugin in err, and keeps its code.
func failed(plugin, verb string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("delegate %s, %s: %w", plugin, verb, err)
}
