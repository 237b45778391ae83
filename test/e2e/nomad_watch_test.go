//go:build e2e

package e2e

import (
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// awaitChange waits until a workload's calls get through, or no longer do, and logs how long that has taken.
func awaitChange(t *testing.T, l *lab.Lab, h *lab.Host, what string, answered bool) {
	t.Helper()
	start := time.Now()
	l.Eventually(what+" counts", func() bool {
		_, err := h.Ask(lab.Call{Addr: lab.Inside4, Timeout: 200 * time.Millisecond})
		return (err == nil) == answered
	})
	t.Logf("%s counts after %s", what, time.Since(start).Round(10*time.Millisecond))
}

func TestNomadTellsOfChanges(t *testing.T) {
	const path = "keybridge/web/vpn-0"
	l := lab.New(t)
	n := startNomad(t, l, l.Shipped("conflist/nomad.conflist"), "node", "variables")
	client := n.put(path, l.Gateway.NewClient())
	startAgent(t, l)
	n.submit("web", func(*api.Job, map[string]string) {})
	h := n.host(n.allocs("web", "running", 1)[0])
	rotate := func() {
		client.Rekey()
		n.put(path, client)
	}

	rotate()
	awaitChange(t, l, h, "a new key", true)
	n.do("var", "purge", path)
	awaitChange(t, l, h, "a deletion", false)
	n.put(path, client)
	awaitChange(t, l, h, "its return", true)

	// The key in use stays good, so that no failover fetches the new one.
	n.stopClient()
	next := n.put(path, l.Gateway.NewClient())
	n.startClient()
	h.AwaitSeenAs(lab.Inside4, next.Addr4)
	n.stopAndRequireClean("web", 1)
}
