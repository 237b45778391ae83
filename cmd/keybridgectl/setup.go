package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/ctl/doctor"
	"github.com/keybridge-cni/keybridge/internal/ctl/setup"
	"github.com/keybridge-cni/keybridge/internal/rootless"
)

func (c *cli) setup() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "setup [docker|podman]",
		Short: "Set up Docker and podman, so that a container needs only its annotation",
		Long: "Set up Docker and podman, so that a container needs only its annotation.\n\n" +
			"It registers the runtimes keybridge and keybridge-auto, and makes the second the default. That one gives a tunnel to a\n" +
			"container with a keybridge annotation, and hands every other to the former default. No container is stopped.\n" +
			"It ends by naming the containers that ask for a tunnel and would not get one.\n\n" +
			"Without a name, it sets up each engine that is installed. You can run it again at any time.",
		Example:   "  sudo keybridgectl setup\n  sudo keybridgectl setup docker --dry-run\n  sudo keybridgectl setup --undo",
		ValidArgs: setup.Engines,
		Args:      cobra.MatchAll(cobra.MaximumNArgs(1), cobra.OnlyValidArgs),
	}
	var o setup.Options
	cmd.Flags().BoolVar(&o.DryRun, "dry-run", false, "say what would change, and change nothing")
	cmd.Flags().BoolVar(&o.Undo, "undo", false, "make the former default runtime the default again")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if rootless.Applies() {
			return errors.New("setup changes the engines' configuration in /etc, also for podman without root: run it with sudo")
		}
		return c.printChecks(doctor.Setup(cmd.Context(), strings.Join(args, ""), o))
	}
	return cmd
}
