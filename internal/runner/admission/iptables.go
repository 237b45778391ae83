package admission

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"slices"
	"strings"
)

// This file is for a FORWARD policy of DROP, as Docker and ufw set it.

// rulesOf spells them as iptables lists them.
func rulesOf(bridge string) []string {
	return []string{
		"FORWARD -i " + bridge + " -j ACCEPT",
		"FORWARD -o " + bridge + " -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT",
	}
}

func iptables(ctx context.Context, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return exec.CommandContext(ctx, "iptables", append([]string{"--wait"}, args...)...).CombinedOutput()
}

func listForward(ctx context.Context) []string {
	output, _ := iptables(ctx, "--list-rules", "FORWARD") // Without iptables nobody has set a policy.
	return strings.Split(string(output), "\n")
}

func presentRules(listed []string, bridge string) []string {
	return slices.DeleteFunc(rulesOf(bridge), func(rule string) bool { return !slices.Contains(listed, "-A "+rule) })
}

func missingRules(ctx context.Context, bridge string) []string {
	listed := listForward(ctx)
	if !slices.Contains(listed, "-P FORWARD DROP") {
		return nil
	}
	return slices.DeleteFunc(rulesOf(bridge), func(rule string) bool { return slices.Contains(listed, "-A "+rule) })
}

func changeRule(ctx context.Context, verb, rule string) error {
	output, err := iptables(ctx, strings.Fields(verb+" "+rule)...)
	if err != nil {
		return fmt.Errorf("iptables: %w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}
