package admission

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/keybridge-cni/keybridge/internal/syspath"
)

// This file is for a FORWARD chain that stops what it does not know. Docker and ufw give it the policy DROP.
// The rules of RHEL's iptables service and of Oracle Cloud's images end in a REJECT.

// catchAll matches a listed rule that has no condition, and gives its target.
var catchAll = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^-A \S+ (?:-m comment --comment (?:"(?:[^"\\]|\\.)*"|\S+) )?-[jg] (\S+)`)
})

// StopsForwarding reports whether the FORWARD chain drops or rejects what none of its rules picks out. program is a build of iptables.
func StopsForwarding(ctx context.Context, program string) bool {
	verdict := verdictOf(ctx, program, "FORWARD")
	return verdict == "DROP" || verdict == "REJECT"
}

// verdictOf returns what a chain does with such a packet, or nothing if it lets the packet go on.
func verdictOf(ctx context.Context, program, chain string) string {
	for _, line := range list(ctx, program, chain) {
		if line == "-P FORWARD DROP" {
			return "DROP"
		}
		match := catchAll().FindStringSubmatch(line)
		if match == nil {
			continue
		}
		switch target := match[1]; target {
		case "ACCEPT", "DROP", "REJECT":
			return target
		case "RETURN":
			return ""
		default:
			if verdict := verdictOf(ctx, program, target); verdict != "" {
				return verdict
			}
		}
	}
	return ""
}

// rulesOf spells them as iptables lists them.
func rulesOf(bridge string) []string {
	return []string{
		"FORWARD -i " + bridge + " -j ACCEPT",
		"FORWARD -o " + bridge + " -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT",
	}
}

func call(ctx context.Context, program string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return exec.CommandContext(ctx, syspath.Find(program), append([]string{"--wait"}, args...)...).CombinedOutput()
}

func list(ctx context.Context, program, chain string) []string {
	output, _ := call(ctx, program, "--list-rules", chain) // Without the program, or for a target that is no chain, there are no rules.
	return strings.Split(string(output), "\n")
}

func presentRules(ctx context.Context, program, bridge string) []string {
	listed := list(ctx, program, "FORWARD")
	return slices.DeleteFunc(rulesOf(bridge), func(rule string) bool { return !slices.Contains(listed, "-A "+rule) })
}

func missingRules(ctx context.Context, program, bridge string) []string {
	present := presentRules(ctx, program, bridge)
	missing := slices.DeleteFunc(rulesOf(bridge), func(rule string) bool { return slices.Contains(present, rule) })
	if len(missing) == 0 || !StopsForwarding(ctx, program) {
		return nil
	}
	return missing
}

func changeRule(ctx context.Context, program, verb, rule string) error {
	output, err := call(ctx, program, strings.Fields(verb+" "+rule)...)
	if err != nil {
		return fmt.Errorf("%s: %w: %s", program, err, bytes.TrimSpace(output))
	}
	return nil
}
