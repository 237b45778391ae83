package runner

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
)

// pluginExec runs plugins for libcni, whose own way shows a plugin's log only after a call that has succeeded.
// After a failure, one of keybridge's warnings often names the cause.
type pluginExec struct{ *invoke.DefaultExec }

func newPluginExec() pluginExec {
	return pluginExec{&invoke.DefaultExec{RawExec: &invoke.RawExec{Stderr: os.Stderr}}}
}

func (e pluginExec) ExecPlugin(ctx context.Context, path string, stdin []byte, env []string) ([]byte, error) {
	if filepath.Base(path) != config.PluginType {
		return e.DefaultExec.ExecPlugin(ctx, path, stdin, env)
	}
	var log bytes.Buffer
	cmd := exec.CommandContext(ctx, path)
	cmd.Env = env
	cmd.Stdin = bytes.NewReader(stdin)
	cmd.Stderr = &log
	output, err := cmd.Output()
	for line := range bytes.Lines(log.Bytes()) {
		// The plugin logs its error too, which the caller reports.
		if !bytes.Contains(line, []byte(" level=ERROR ")) {
			_, _ = e.Stderr.Write(line)
		}
	}
	if err == nil {
		return output, nil
	}
	reply := new(types.Error)
	if json.Unmarshal(output, reply) != nil {
		return nil, fmt.Errorf("the plugin %s has failed without a reply: %w", path, err)
	}
	return nil, reply
}
