// Keybridgectl runs programs behind a tunnel, and checks, explains, lists and repairs what the plugin does on a node.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/containernetworking/plugins/pkg/utils/buildversion"
	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/cni"
	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/datapath/daemon"
	"github.com/keybridge-cni/keybridge/internal/datapath/forwarder"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// The exit codes beside 0.
const (
	exitFinding = 1
	exitMisuse  = 2
)

// errReported ends a verb whose findings are in its output already.
var errReported = errors.New("reported")

// cli holds what all verbs share.
type cli struct {
	stateDir string
	json     bool
	// started is set once the command line has been accepted.
	started bool
	// exitCode is set by a verb that has codes of its own.
	exitCode *int
}

func main() {
	worker.RunIfAsked()
	forwarder.RunIfAsked()
	runner.ReapIfAsked()
	os.Exit(run())
}

func run() int {
	c := new(cli)
	root := &cobra.Command{
		Use:   "keybridgectl",
		Short: "Run programs behind a tunnel, and maintain a node's tunnels",
		Long: "Run programs behind a tunnel, and maintain a node's tunnels.\n\n" +
			"The exit code is 0 for success, 1 for a finding and 2 for misuse.",
		Example:       "  keybridgectl run provider.conf -- curl https://example.net\n  sudo keybridgectl list",
		Version:       buildversion.BuildVersion,
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(*cobra.Command, []string) error {
			c.started = true
			return daemon.ForbidDumps()
		},
	}
	root.PersistentFlags().StringVar(&c.stateDir, "state-dir", config.DefaultStateDir,
		"the folder of the records. Without root it is $XDG_RUNTIME_DIR/keybridge")
	root.PersistentFlags().BoolVar(&c.json, "json", false, "print JSON")
	root.AddCommand(c.run(), c.exec(), c.up(), c.down(), c.validate(), c.explain(), c.list(), c.show(), c.doctor(), c.setup(),
		c.sync(), c.agent(), c.guard(), c.install(), c.uninstall(), c.inUse(), c.keepHubsOnNode())

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	cmd, err := root.ExecuteContextC(ctx)
	switch {
	case c.exitCode != nil:
		if err != nil {
			fmt.Fprintln(os.Stderr, "keybridgectl:", fault.Message(err))
		}
		return *c.exitCode
	case err == nil:
		return 0
	case !c.started:
		fmt.Fprintf(os.Stderr, "keybridgectl: %s\nSee '%s --help'.\n", fault.OneLine(err.Error()), cmd.CommandPath())
		return exitMisuse
	case errors.Is(err, errReported):
	case c.json:
		_ = output.JSON(map[string]any{"error": cni.Reply(err)})
	default:
		fmt.Fprintln(os.Stderr, "keybridgectl:", fault.Message(err))
	}
	return exitFinding
}

// dir is absolute, because a revived worker runs in another directory.
func (c *cli) dir() state.Dir {
	path, _ := filepath.Abs(c.stateDir)
	return state.Dir(path)
}

// print writes value as JSON, or else the tables. With failed set, the verb ends as a finding.
func (c *cli) print(value any, failed bool, tables ...output.Table) (err error) {
	if c.json {
		err = output.JSON(value)
	} else {
		err = output.Tables(tables...)
	}
	if err == nil && failed {
		return errReported
	}
	return err
}
