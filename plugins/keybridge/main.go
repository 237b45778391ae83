// Keybridge is a CNI plugin that gives a workload a bridged interface and its own WireGuard
// tunnel, keyed from a secret store, behind a kill switch.
//
// Reading the cgroup's CPU limit would cost every call time, and a call lives for milliseconds.
//
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
package main

import (
	"context"
	"log/slog"
	"os"
	"strings"

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/plugins/pkg/utils/buildversion"

	"github.com/keybridge-cni/keybridge/internal/cni"
	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/datapath/daemon"
	"github.com/keybridge-cni/keybridge/internal/datapath/forwarder"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
)

func main() {
	worker.RunIfAsked()
	forwarder.RunIfAsked()
	skel.PluginMainFuncs(skel.CNIFuncs{
		Add:    verb("ADD", add),
		Del:    verb("DEL", cni.Del),
		Check:  verb("CHECK", cni.Check),
		GC:     verb("GC", cni.GC),
		Status: verb("STATUS", cni.Status),
	}, config.Versions, buildversion.BuildString(config.PluginType))
}

func add(ctx context.Context, req cni.Request) error {
	if err := daemon.ForbidDumps(); err != nil {
		return err
	}
	result, err := cni.Add(ctx, req)
	if err != nil {
		return err
	}
	return types.PrintResult(result, req.Config.CNIVersion)
}

func verb(name string, run func(context.Context, cni.Request) error) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		// ADD refuses the node's own namespace before it acts. skel would do so afterwards, and fail every DEL.
		args.NetnsOverride = "1"
		c, err := config.Parse(args.StdinData)
		log := newLogger(c).With("verb", name, "network", c.Name)
		if args.ContainerID != "" {
			log = log.With("container", args.ContainerID, "ifname", args.IfName)
		}
		// DEL and CHECK work from the record, whatever has happened to the configuration since.
		if err == nil || name == "DEL" || name == "CHECK" {
			err = run(context.Background(), cni.Request{
				Config: c, ContainerID: args.ContainerID, IfName: args.IfName, NetNS: args.Netns, Args: args.Args,
				Path: args.Path, Log: log,
			})
		}
		if err == nil {
			return nil
		}
		reply := cni.Reply(err)
		if name == "DEL" {
			// go-cni takes a DEL that says so for a success, and skips the rest of the chain.
			reply.Msg = strings.ReplaceAll(reply.Msg, "not found", "missing")
		}
		log.Error(reply.Msg, "code", reply.Code)
		return reply
	}
}

// newLogger never writes to stdout, which carries only the reply.
func newLogger(c *config.Config) *slog.Logger {
	options := &slog.HandlerOptions{Level: c.LogLevel}
	log := slog.New(slog.NewTextHandler(os.Stderr, options))
	if c.LogFile == "" {
		return log
	}
	file, err := os.OpenFile(c.LogFile, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		log.Warn("logging to stderr", "error", err)
		return log
	}
	return slog.New(slog.NewTextHandler(file, options))
}
