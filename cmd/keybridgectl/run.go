package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/settings"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

// runnerFlags gives cmd the flags that run and up share. The function returned checks them and fills in o.
func runnerFlags(cmd *cobra.Command, o *runner.Options) cobra.PositionalArgs {
	flags, given := cmd.Flags(), map[settings.Name]*[]string{}
	for _, setting := range settings.All() {
		if setting.Name != settings.Secret {
			given[setting.Name] = flags.StringArray(string(setting.Name), nil, setting.Help)
		}
	}
	publish := flags.StringArrayP("publish", "p", nil, "lead a port of the node's into the namespace, as `8080:80` or 127.0.0.1:5353:53/udp")
	flags.StringVar(&o.Network, "network", "", "a conflist's `name` or path, in the place of the built-in network")
	flags.StringArrayVar(&o.Gateways, "gateway", nil, "a `host:port` that a ticket may name")
	return func(*cobra.Command, []string) error {
		for _, setting := range settings.All() {
			if values := given[setting.Name]; values != nil && len(*values) > 0 {
				pair := cniargs.Pair{Key: setting.Arg, Value: strings.Join(*values, ",")}
				if err := settings.CheckArg(pair.Key, pair.Value); err != nil {
					return fmt.Errorf("--%s: %w", setting.Name, err)
				}
				o.Args = append(o.Args, pair)
			}
		}
		for _, text := range *publish {
			port, err := runner.ParsePort(text)
			if err != nil {
				return fmt.Errorf("--publish %w", err)
			}
			o.Publish = append(o.Publish, port)
		}
		return nil
	}
}

func warn(text string) { fmt.Fprintln(os.Stderr, "keybridgectl: warning:", fault.Printable(text)) }

func (c *cli) run() *cobra.Command {
	var o runner.Options
	program := runner.Program{Warn: warn}
	cmd := &cobra.Command{
		Use: "run SECRET [flags] -- COMMAND...", Short: "Run one program behind a tunnel", DisableFlagsInUseLine: true,
		Long: "Run one program behind a tunnel, and remove everything when it ends.\n\n" +
			"SECRET is a path if it has a / or ends in .conf, and otherwise a name in the store.\n" +
			"The exit code is the program's; or 125 if there is no tunnel, 126 if the program cannot run, and 127 if it is missing.",
		Example: "  sudo keybridgectl run provider.conf -- curl https://example.net\n  sudo keybridgectl run vpn --publish 8080:80 -- busybox httpd -f",
		// This process sees no secret, and the program keeps its core dumps.
		PersistentPreRun: func(*cobra.Command, []string) { c.started = true },
	}
	cmd.Flags().StringVarP(&program.User, "user", "u", "", "run as this `user`[:group], and not as the one who called sudo")
	cmd.Args = cobra.MatchAll(runnerFlags(cmd, &o), func(cmd *cobra.Command, args []string) error {
		if cmd.ArgsLenAtDash() != 1 || len(args) < 2 {
			return errors.New("give the secret, then -- and the command")
		}
		return nil
	})
	cmd.RunE = func(_ *cobra.Command, args []string) (err error) {
		o.Secret, program.Argv = args[0], args[1:]
		code, err := runner.Run(c.dir(), o, program)
		c.exitCode = &code
		return err
	}
	return cmd
}

func (c *cli) up() *cobra.Command {
	var o runner.Options
	cmd := &cobra.Command{
		Use: "up NAME", Short: "Make the namespace /run/netns/NAME, with a tunnel",
		Long:    "Make the namespace /run/netns/NAME, with a tunnel. It lasts until down, and has its resolver files in /etc/netns/NAME.",
		Example: "  sudo keybridgectl up vpn --secret provider.conf\n  sudo ip netns exec vpn curl https://example.net",
	}
	secret := cmd.Flags().String("secret", "", "the secret's `name` or path (default NAME)")
	cmd.Args = cobra.MatchAll(cobra.ExactArgs(1), runnerFlags(cmd, &o))
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		o.Secret = cmp.Or(*secret, args[0])
		path, warnings, err := runner.Up(cmd.Context(), c.dir(), args[0], o)
		if err != nil {
			return err
		}
		for _, warning := range warnings {
			warn(warning)
		}
		return c.print(map[string]string{"netns": path}, false, output.Table{{path + " is up"}})
	}
	return cmd
}

func (c *cli) down() *cobra.Command {
	return &cobra.Command{
		Use: "down NAME", Short: "Remove a namespace that up has made", Args: cobra.ExactArgs(1),
		Long:    "Remove a namespace that up has made. A program that still runs there is left without a network.",
		Example: "  sudo keybridgectl down vpn",
		RunE: func(cmd *cobra.Command, args []string) error {
			found, err := runner.Down(cmd.Context(), c.dir(), args[0])
			if err != nil {
				return err
			}
			return c.print(map[string]bool{"removed": found}, false, output.Table{{args[0] + map[bool]string{true: " is down", false: " was not up"}[found]}})
		},
	}
}
