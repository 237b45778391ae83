package delegate

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// process replaces the CNI library's way to run a plugin, which kills only the direct child
// and copies whatever the plugin prints into errors.
type process struct {
	invoke.DefaultExec
	Runner
	secrets map[string]secret.Value
}

// ExecPlugin runs the plugin in a process group of its own, which ends whole at the deadline.
func (p *process) ExecPlugin(ctx context.Context, path string, stdin []byte, environ []string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, p.Timeout)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path)
	cmd.Env = environ
	cmd.Stdin = bytes.NewReader(stdin)
	cmd.Stdout = &stdout
	cmd.Stderr = &stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = time.Second
	if p.Inherit != nil {
		cmd.ExtraFiles = []*os.File{p.Inherit}
	}

	// Pdeathsig fires when the forking thread ends, so that thread must not be lent out.
	runtime.LockOSThread()
	err := cmd.Run()
	runtime.UnlockOSThread()

	var reply types.Error
	_, exited := errors.AsType[*exec.ExitError](err)
	switch {
	case err == nil || errors.Is(err, exec.ErrWaitDelay):
		if stderr.Len() > 0 {
			p.Log.Warn("the delegate wrote to stderr", "text", p.scrub(stderr.String()))
		}
		return stdout.Bytes(), nil
	case ctx.Err() != nil:
		return nil, fault.New(fault.TryAgain, "%w within %s: find out what it waits for, or raise timeout", ErrNoAnswer, p.Timeout)
	case !exited:
		return nil, fault.New(fault.BadConfig, "%w, since it does not start: %w", ErrNoAnswer, err)
	case json.Unmarshal(stdout.Bytes(), &reply) == nil && reply.Code != 0:
		return nil, fault.New(fault.Code(reply.Code), "%s", p.scrub(reply.Error()))
	}
	return nil, fault.New(fault.Internal, "%w: %s", err, p.scrub(stdout.String()+stderr.String()))
}

// scrub takes the passed secrets out of the delegate's words, in the forms in which a plugin
// would echo them, and shortens the rest.
func (p *process) scrub(text string) string {
	const maxQuoted = 2000
	for _, value := range p.secrets {
		// Line by line, since a plugin may quote only the line that it did not like.
		for line := range strings.Lines(value.Reveal()) {
			line = strings.TrimSpace(line)
			if line == "" {
				continue
			}
			for _, quoted := range []string{string(encode(line)), strconv.Quote(line), `"` + line + `"`} {
				text = strings.ReplaceAll(text, quoted[1:len(quoted)-1], value.String())
			}
		}
	}
	return strings.TrimSpace(text[:min(len(text), maxQuoted)])
}
