package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"

	"github.com/spf13/cobra"

	"github.com/keybridge-cni/keybridge/internal/agent"
	"github.com/keybridge-cni/keybridge/internal/ctl/output"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/hub"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const keepHubsVerb = "keep-hubs"

func (c *cli) hubSyncer() *agent.Syncer { return &agent.Syncer{Dir: c.dir(), Log: c.logger()} }

// keepHubsFromPod runs this program again among the node's mounts. A pod can neither mount a hub's namespace for the
// plugin to see, nor run the node's iptables. An agent that may not enter them leaves the hubs to the plugin's next call.
func (c *cli) keepHubsFromPod(ctx context.Context) (outcomes []agent.Outcome) {
	if !mayRevive() || !hub.NeedsKeeping(c.dir()) {
		return nil
	}
	err := netns.InNodesMounts(func() error {
		cmd := exec.CommandContext(ctx, "/proc/self/exe", keepHubsVerb, "--state-dir", string(c.dir()))
		cmd.Env = []string{}
		cmd.Stderr = os.Stderr
		printed, err := cmd.Output()
		if err != nil {
			return err
		}
		return json.Unmarshal(printed, &outcomes)
	})
	if err != nil {
		problem := fault.Message(fmt.Errorf("this pod must be privileged and have hostPID to repair hubs: %w", err))
		return []agent.Outcome{{Key: state.HubKey("*"), Changed: []string{}, Problem: problem}}
	}
	return outcomes
}

// keepHubsOnNode is the verb that [cli.keepHubsFromPod] runs.
func (c *cli) keepHubsOnNode() *cobra.Command {
	return &cobra.Command{
		Use: keepHubsVerb, Short: "Remove the hubs without members, and restore the others", Hidden: true, Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return output.JSON(c.hubSyncer().KeepHubs(cmd.Context())) },
	}
}
