//go:build e2e

package e2e

import (
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/nomad/api"
	"github.com/stretchr/testify/assert"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestNomadScalesAndDeploysACanaryOnOneTicket(t *testing.T) {
	l := lab.New(t)
	g := l.NewTicketGateway().Start()
	conflist := strings.Replace(l.Shipped("conflist/nomad.conflist"), `"masquerade"`, strings.Trim(lab.Encode(lab.Listed(g)), "{}")+`, "masquerade"`, 1)
	n := startNomad(t, l, conflist, "node", "variables")
	startAgent(t, l)
	ticket := l.WriteFile("servers/ticket", g.Ticket("billing"))
	n.do("var", "put", "keybridge/billing/vpn", "wireguard=@"+ticket)
	// Each replica calls a server outside without a pause, and logs how it is seen.
	deploy := func(version string, count int) {
		n.submit("billing", func(j *api.Job, args map[string]string) {
			args["KEYBRIDGE_SECRET"], j.Meta, j.TaskGroups[0].Count = "vpn", map[string]string{"version": version}, &count
			j.Update = &api.UpdateStrategy{Canary: new(1), AutoPromote: new(true), MaxParallel: new(10), MinHealthyTime: new(time.Second)}
			j.TaskGroups[0].Tasks[1].Config["args"] = []string{"sh", "-c", "while true; do busybox nc -w 2 " + lab.Inside4 + " 7 </dev/null || echo FAILED; busybox usleep 100000; done"}
		})
	}
	deployed := func(times, count int) {
		l.Eventually("the deployment has succeeded", func() bool { return strings.Count(n.do("job", "deployments", "billing"), "successful ") == times })
		n.allocs("billing", "running", count)
	}
	deploy("1", 3)
	deployed(1, 3)
	n.do("job", "scale", "-detach", "billing", "10")
	deployed(2, 10)
	deploy("2", 10)
	deployed(3, 10)

	for _, a := range n.allocs("billing", "", 20) {
		calls := n.do("alloc", "logs", "-task", "server", a.ID)
		assert.NotEmpty(t, calls)
		assert.Empty(t, strings.TrimSpace(strings.ReplaceAll(calls, g.Source4+" "+lab.Inside4, "")))
	}
	assert.Len(t, g.List().Leases, 20)
	l.Ctl(0, "list")

	replica := n.host(n.allocs("billing", "running", 10)[0])
	g.Ctl(0, "revoke", ticket)
	l.RequireUnreached(replica, lab.Call{Addr: lab.Inside4})
	n.stopAndRequireClean("billing", 20)
}

func TestTicketInVault(t *testing.T) {
	l := lab.New(t)
	g, v := l.NewTicketGateway().Start(), startVault(t, l)
	v.do("kv", "put", "secret/keybridge/default/vpn", "wireguard=@"+l.WriteFile("servers/ticket", g.Ticket("billing")))
	assert.Equal(t, g.Source4, l.Network(lab.Listed(g), v.store()).Attach(vpn).SeenAs(lab.Inside4))
}
