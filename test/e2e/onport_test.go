//go:build e2e

package e2e

import (
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// with returns the flags that give a container settings, each as NAME=VALUE.
func (e *engine) with(settings ...string) (flags []string) {
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		if e.tunnel[2] == "--annotation" {
			flags = append(flags, "--annotation", "keybridge/"+setting)
		} else {
			flags = append(flags, "--env", "KEYBRIDGE_"+strings.ToUpper(strings.ReplaceAll(name, "-", "_"))+"="+value)
		}
	}
	return flags
}

func TestContainersLearnTheirPort(t *testing.T) {
	for name, start := range map[string]func(*testing.T) *engine{
		"Docker": func(t *testing.T) *engine { return startDocker(t) },
		"podman": func(t *testing.T) *engine { return startPodman(t, podman5) },
	} {
		t.Run(name, func(t *testing.T) {
			e := start(t)
			l := e.lab
			startMiniupnpd(t, l, e.first)
			startMiniupnpd(t, l, e.second)
			startAgent(t, l)
			// It fails at its first try, as for a program that is still starting.
			const hook = `on-port=mkdir /dev/shm/tried && exit 3; echo told $KEYBRIDGE_PORT as $(id -u) with $OWN $(grep CapEff /proc/self/status)`
			flags := append(e.with("forward=natpmp@"+lab.Gateway4, hook), "--env", "OWN=own", "--env", "FIREWALL_OUTBOUND_SUBNETS=10.0.0.0/8")
			e.run("run -d --name client --user 1234 TUNNEL", append(flags, "busybox", "sleep", "600")...)
			logs := func() string {
				output, _ := l.Node.Run(command(t, "env", append(e.env, "HOME="+l.Path("servers"), e.name, "logs", "client")...))
				return output
			}
			for range 2 {
				l.Eventually("it has been told the port", func() bool {
					port := regexp.MustCompile(`forwarded port +(\d+)`).FindStringSubmatch(l.Ctl(lab.AnyCode, "show", "client"))
					return port != nil && strings.Contains(logs(), fmt.Sprintf("told %s as 1234 with own CapEff: 0000000000000000", port[1]))
				})
				l.Ctl(0, "sync", "--next", "client")
			}
			assert.Contains(t, logs(), "gluetun's, and keybridge does not read them: FIREWALL_OUTBOUND_SUBNETS")

			e.run("run -d --name joined --network container:client RUNTIME busybox sleep 600")
			assert.Regexp(t, `workload +client`, l.Ctl(lab.AnyCode, "show", "joined"))
			assert.Regexp(t, `(?m)^client `, l.Ctl(0, "sync"))
			e.refused("TUNNEL "+strings.Join(e.with("on-port=true"), " ")+" busybox", "needs a forwarded port")
			e.run("stop -t 0 joined client")
			e.run("rm joined")
			e.run("rm client")
			left, _ := filepath.Glob(l.Path("state", ".on-port", "*"))
			assert.Empty(t, left)
		})
	}
}
