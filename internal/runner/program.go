package runner

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/containernetworking/cni/pkg/types"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/state"
)

// The exit codes of [Run] and [Exec] that are not the program's, as env and docker have them.
const (
	ExitFailed, exitCannotRun, exitNotFound = 125, 126, 127
	exitSignal                              = 128
)

var forwarded = []os.Signal{unix.SIGINT, unix.SIGQUIT, unix.SIGTERM, unix.SIGHUP, unix.SIGUSR1, unix.SIGUSR2}

// Program is what [Run] and [Exec] run.
type Program struct {
	Argv []string
	// User is a name or an id, with :GROUP if need be. If it is empty, that is whoever has called sudo.
	User string
	// Keep has [Run] last until the last of the program's processes has ended.
	Keep bool
	Warn func(string)
	// Agent, if it is set, maintains the attachment of [Run] until ctx ends.
	Agent func(ctx context.Context, key state.Key)
}

// command returns the exit code beside an error.
func (p Program) command() (*exec.Cmd, int, error) {
	who, err := findAccount(p.User)
	if err != nil {
		return nil, ExitFailed, err
	}
	cmd, err := who.command(context.Background(), p.Argv...)
	switch {
	case errors.Is(err, os.ErrPermission):
		return nil, exitCannotRun, err
	case err != nil:
		return nil, exitNotFound, err
	}
	cmd.Stdin = os.Stdin
	cmd.Stdout = os.Stdout
	cmd.Stderr = os.Stderr
	return cmd, 0, nil
}

// catchSignals returns a context that ends with the first of them.
func catchSignals() (ctx context.Context, signals <-chan os.Signal, stop func()) {
	all := make(chan os.Signal, 8)
	caught := slices.DeleteFunc(slices.Clone(forwarded), signal.Ignored) // As under nohup.
	signal.Notify(all, caught...)
	ctx, stop = signal.NotifyContext(context.Background(), caught...)
	return ctx, all, stop
}

// Run runs a program behind a tunnel, removes everything when it ends, and returns the exit code.
func Run(dir state.Dir, o Options, p Program) (code int, err error) {
	cmd, code, err := p.command()
	if err != nil {
		return code, err
	}
	o.source, err = findSource(o.Secret)
	if err != nil {
		return ExitFailed, err
	}
	ctx, signals, stop := catchSignals()
	defer stop()
	n, err := create(ctx, dir, "run-"+strings.ToLower(rand.Text()[:8]), o, true)
	switch {
	case ctx.Err() != nil:
		code = exitSignal + int((<-signals).(syscall.Signal))
		if err != nil {
			return code, nil
		}
	case err != nil:
		return ExitFailed, err
	default:
		code, err = n.run(n.recordsIn(dir), p, cmd, signals)
	}
	// The plugins inherit this, so that a second Ctrl-C does not stop their DEL.
	signal.Ignore(forwarded...)
	return code, errors.Join(err, n.remove(ctx))
}

func (n *Namespace) run(dir state.Dir, p Program, cmd *exec.Cmd, signals <-chan os.Signal) (int, error) {
	key := n.Key()
	ctx, stop := context.WithCancel(context.Background())
	var beside sync.WaitGroup
	defer beside.Wait()
	defer stop()
	c, err := join(ctx, dir, key, n.dns)
	if err != nil {
		return ExitFailed, err
	}
	if p.Agent != nil {
		beside.Go(func() { p.Agent(ctx, key) })
	}
	if n.OnPort != nil {
		beside.Go(func() { n.followPort(ctx, dir, p.Warn) })
	}
	return p.runAs(c, cmd, signals, "add --keep to let them go on")
}

// Exec runs a program in the tunnel of an attachment that is there, and returns the exit code.
func Exec(dir state.Dir, key state.Key, p Program) (int, error) {
	cmd, code, err := p.command()
	if err != nil {
		return code, err
	}
	c, err := join(context.Background(), dir, key, types.DNS{})
	if err != nil {
		return ExitFailed, err
	}
	_, signals, stop := catchSignals()
	defer stop()
	return p.runAs(c, cmd, signals, "run them in the foreground")
}

// runAs runs cmd as c. The cure is for the warning about a program that leaves others behind.
func (p Program) runAs(c *confined, cmd *exec.Cmd, signals <-chan os.Signal, cure string) (int, error) {
	defer c.ns.Close()
	for _, warning := range c.warnings {
		p.Warn(warning)
	}
	c.cmd = cmd
	c.signals = signals
	c.warn = p.Warn
	c.keep = p.Keep
	code, err := c.run()
	if c.leftovers != nil && err == nil {
		p.Warn(fmt.Sprintf("the program has left others running, which are now ended (%s): %s", strings.Join(c.leftovers, ", "), cure))
	}
	return code, err
}
