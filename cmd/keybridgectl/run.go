package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/rootless"
	"github.com/keybridge-cni/keybridge/internal/runner"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

// A switchValue is shown in the help as a flag without a value.
type switchValue struct{ pflag.Value }

func (switchValue) Type() string     { return "bool" }
func (switchValue) IsBoolFlag() bool { return true }

// runnerFlags gives cmd the flags that run and up share. The function returned checks them and fills in o.
func runnerFlags(cmd *cobra.Command, o *runner.Options) cobra.PositionalArgs {
	flags := cmd.Flags()
	given := map[settings.Name]*[]string{}
	for _, setting := range settings.All() {
		if setting.Name != settings.Secret {
			given[setting.Name] = flags.StringArray(string(setting.Name), nil, setting.Help)
		}
		if setting.IsSwitch {
			flag := flags.Lookup(string(setting.Name))
			flag.Value = switchValue{flag.Value}
			flag.NoOptDefVal = "true"
			flag.DefValue = "false"
		}
	}
	publish := flags.StringArrayP("publish", "p", nil,
		"publish a port: `8080:80` for private networks, 0.0.0.0:8080:80 for everyone, "+
			"127.0.0.1:5353:53/udp for this machine only")
	flags.StringVar(&o.Network, "network", "", "a conflist's `name` or path, instead of the built-in network")
	flags.StringArrayVar(&o.Gateways, "gateway", nil, "a `host:port` that a ticket may name")
	onPort := flags.String("on-port", "",
		"a shell `command` to run in the tunnel for each new forwarded port. It gets the port in $KEYBRIDGE_PORT")
	return func(*cobra.Command, []string) error {
		if *onPort != "" && len(*given[settings.Forward]) == 0 && o.Network == "" {
			return errors.New("--on-port needs a forwarded port: add --forward natpmp")
		}
		if *onPort != "" {
			o.OnPort = &runner.OnPort{Command: *onPort}
		}
		for _, setting := range settings.All() {
			values := given[setting.Name]
			if values == nil || len(*values) == 0 {
				continue
			}
			text := strings.Join(*values, ",")
			if err := settings.CheckArg(setting.Arg, text); err != nil {
				return fmt.Errorf("--%s: %w", setting.Name, err)
			}
			o.Args = append(o.Args, cniargs.Pair{Key: setting.Arg, Value: text})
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

const aboutExitCodes = "The exit code is the program's. " +
	"It is 125 if there is no tunnel, 126 if the program cannot run, and 127 if it is missing."

// runsProgram gives cmd what run and exec share. do gets the argument before the program's.
func (c *cli) runsProgram(cmd *cobra.Command, subject string, program *runner.Program, do func(string) (int, error)) {
	program.Warn = warn
	cmd.DisableFlagsInUseLine = true
	// The program keeps its core dumps.
	cmd.PersistentPreRun = func(*cobra.Command, []string) { c.started = true }
	cmd.Flags().StringVarP(&program.User, "user", "u", "", "run as this `user`[:group], and not as the one who called sudo")
	errNoDash := fmt.Errorf("put -- between the %s and the command, as in: %s %s -- curl -sS example.net",
		subject, "keybridgectl "+cmd.Name(), strings.ToUpper(subject))
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		if cmd.ArgsLenAtDash() != 1 || len(args) < 2 {
			return errNoDash
		}
		return nil
	}
	cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		if slices.Contains(os.Args, "--") {
			return err
		}
		return fmt.Errorf("%w: %w", err, errNoDash) // The flag is likely the program's.
	})
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		program.Argv = args[1:]
		code, err := do(args[0])
		c.exitCode = &code
		return err
	}
}

func (c *cli) run() *cobra.Command {
	var o runner.Options
	var program runner.Program
	cmd := &cobra.Command{
		Use: "run SECRET [flags] -- COMMAND...", Short: "Run one program behind a tunnel",
		Long: "Run one program behind a tunnel, and remove everything when it ends. Without root, that needs pasta.\n\n" +
			"SECRET is a path if it has a / or ends in .conf, - for the standard input, and otherwise a name in the store.\n" +
			aboutExitCodes,
		Example: "  keybridgectl run provider.conf -- curl https://example.net\n" +
			"  sudo keybridgectl run vpn --publish 8080:80 -- busybox httpd -f",
	}
	cmd.Flags().BoolVar(&program.Keep, "keep", false,
		"wait for all of the program's processes, so that it can go into the background")
	c.runsProgram(cmd, "secret", &program, func(secret string) (int, error) {
		o.Secret = secret
		if o.OnPort != nil {
			o.OnPort.User = program.User
		}
		if rootless.Applies() {
			return c.runWithoutRoot(o, program)
		}
		return runner.Run(c.dir(), o, program)
	})
	cmd.Args = cobra.MatchAll(runnerFlags(cmd, &o), cmd.Args)
	return cmd
}

func (c *cli) exec() *cobra.Command {
	var program runner.Program
	cmd := &cobra.Command{
		Use: "exec WORKLOAD [flags] -- COMMAND...", Short: "Run a program in the tunnel of a running workload",
		Long: "Run a program in the tunnel of a running workload, confined as under run. It ends with that workload.\n\n" +
			aboutWorkloads + "\n" + aboutExitCodes,
		Example: "  sudo keybridgectl exec web -- curl https://example.net",
	}
	c.runsProgram(cmd, "workload", &program, func(name string) (int, error) {
		key, err := c.findTunnel(name)
		if err == nil {
			err = c.enterOwnerOf(key)
		}
		if err != nil {
			return runner.ExitFailed, err
		}
		return runner.Exec(c.dir(), key, program)
	})
	return cmd
}

// findTunnel returns the one attachment of a workload that has a tunnel.
func (c *cli) findTunnel(name string) (state.Key, error) {
	c.preferOwnState()
	keys, err := c.find(name)
	if err != nil {
		return state.Key{}, err
	}
	tunnelled := slices.DeleteFunc(slices.Clone(keys), func(key state.Key) bool {
		r, _ := c.dir().Load(key) // One that is damaged cannot be joined.
		return r == nil || r.Tunnel() == nil
	})
	if len(tunnelled) > 1 {
		return state.Key{}, fmt.Errorf("%q is both %s and %s: give a container's id", name, tunnelled[0], tunnelled[1])
	}
	return append(tunnelled, keys...)[0], nil
}

func (c *cli) up() *cobra.Command {
	var o runner.Options
	cmd := &cobra.Command{
		Use: "up NAME", Short: "Make the namespace /run/netns/NAME, with a tunnel",
		Long:    "Make the namespace /run/netns/NAME, with a tunnel. It lasts until down, and has its resolver files in /etc/netns/NAME.",
		Example: "  sudo keybridgectl up vpn --secret provider.conf\n  sudo keybridgectl exec vpn -- curl https://example.net",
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
			outcome := " was not up"
			if found {
				outcome = " is down"
			}
			return c.print(map[string]bool{"removed": found}, false, output.Table{{args[0] + outcome}})
		},
	}
}
