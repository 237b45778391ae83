//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// containersShareAKey gives two containers the same file, and no further setting.
func (e *engine) containersShareAKey() {
	t, l := e.t, e.lab
	account := e.first.NewClient()
	account.Extra = "DNS = " + providerDNS
	l.Store("one", account.File())
	oneFile := strings.Replace(strings.Join(e.tunnel[:4], " "), "=vpn", "=one", 1)
	for i, name := range []string{"first", "second"} {
		e.run(fmt.Sprintf("run -d --name %s --network apps -p 809%d:80 %s busybox httpd -f -p 80", name, i, oneFile))
	}
	uplink := l.Hub().Link("eth0").Attrs().ParentIndex
	e.run("restart -t 0 first")
	assert.Equal(t, uplink, l.Hub().Link("eth0").Attrs().ParentIndex, "it is the same hub")
	for _, name := range []string{"first", "second"} {
		assert.Equal(t, e.first.Endpoint, e.seenAs(name))
		assert.Contains(t, e.run("exec "+name+" nslookup -type=txt shared.example.net"), `"`+providerDNS+`"`)
	}
	assert.Zero(t, l.InClear())
	for _, port := range []string{"8090", "8091"} {
		assert.Contains(t, l.Node.Get("http://"+lab.Node4+":"+port), "404 Not Found")
	}
	e.run("stop -t 0 first second")
	e.run("rm first second")
	l.Ctl(0, "check-unused") // It does not wait for the hub's last minute.
	assert.Empty(t, l.Hubs())

	// A hub would give this one a way out that its network has not. An old Docker gives even this network a default route.
	e.run("network create --internal closed")
	hasWayOut := strings.Contains(e.run("run --rm --network closed busybox ip route"), "default")
	output, _ := e.try(e.words("run --rm --network closed "+oneFile+" busybox sh -c", callOut)...)
	assert.Equal(t, hasWayOut, strings.HasSuffix(output, " "+lab.Inside4), output)
	assert.Equal(t, hasWayOut, len(l.Hubs()) == 1)
	assert.Zero(t, l.InClear())
	l.Ctl(0, "check-unused")
}

func TestNomadJobSharesAKey(t *testing.T) {
	l := lab.New(t)
	conflist := strings.Replace(l.Shipped("conflist/nomad.conflist"), `"allow":`, `"allowAlso": {"share": true}, "allow":`, 1)
	n := startNomad(t, l, conflist, "node", "variables")
	// A Variable's path has no dots.
	hostname, _ := os.Hostname()
	secret := map[bool]string{true: "vpn-shared", false: "vpn-{node}"}[strings.Contains(hostname, ".")]
	name := strings.Replace(secret, "{node}", hostname, 1)
	client := n.put("keybridge/crowd/"+name, l.Gateway.NewClient())
	private := l.Gateway.NewClient()
	private.Endpoint = "10.59.0.1:53"
	n.put("keybridge/prying/"+name, private)
	startAgent(t, l)
	for job, count := range map[string]int{"crowd": 3, "prying": 1} {
		n.submit(job, func(j *api.Job, args map[string]string) {
			j.TaskGroups[0].Count = &count
			args["KEYBRIDGE_SECRET"], args["KEYBRIDGE_SHARE"] = secret, "true"
		})
	}
	assert.Contains(t, events(n.allocs("prying", "failed", 1)[0]), "where a job's hub may not send")
	allocs := n.allocs("crowd", "running", 3)
	assert.Len(t, l.Hubs(), 1)

	client.Rekey()
	n.put("keybridge/crowd/"+name, client)
	for _, a := range allocs {
		n.host(a).AwaitSeenAs(lab.Inside4, client.Addr4)
	}
	// A node whose own token is refused learns nothing about its members.
	token := readText(t, l.Path("nomad.token"))
	l.WriteFile("nomad.token", "00000000-0000-0000-0000-000000000000")
	assert.Contains(t, l.Ctl(1, "sync"), "answers 403")
	assert.Equal(t, client.Addr4, n.host(allocs[0]).SeenAs(lab.Inside4))
	l.WriteFile("nomad.token", token)
	assert.Zero(t, l.InClear())

	n.do("job", "stop", "-detach", "crowd")
	n.allocs("crowd", "complete", 3)
	l.Eventually("only the hub is left", func() bool { return len(l.Leases()) == 0 })
	l.Ctl(lab.AnyCode, "check-unused")
	l.Eventually("nothing is left", func() bool { return len(l.Leftovers()) == 0 })
}

// membersKeepTheirOwnRights follows [deployed.vault], whose policy lets only the account default read the secret.
func (d *deployed) membersKeepTheirOwnRights(t *testing.T, v *vault, client *lab.Client) {
	l := d.lab
	member := func(name, account string) *sandbox {
		pod := newPod("team", name, "keybridge/secret", "vpn", "keybridge/share", "true")
		pod.Spec.ServiceAccountName = account
		l.Eventually("the webhook has the policy", func() bool { _, err := d.submit(pod, "--dry-run=server"); return err == nil })
		s, err := d.sandboxOf(d.create(pod))
		if err != nil {
			require.ErrorContains(t, err, "permission denied")
			return nil
		}
		return s
	}
	setGuests := func(policies string) {
		v.do("write", "auth/kubernetes/role/keybridge", "token_policies=keybridge-pod"+policies)
	}
	v.do("policy", "write", "guests", l.WriteFile("servers/guests.hcl", `path "secret/data/keybridge/team/default/vpn" { capabilities = ["read"] }`))
	setGuests(",guests")
	guest, own := member("guest", "stranger"), member("own", "default")
	assert.Len(t, l.Hubs(), 1)
	assert.Equal(t, client.Addr4, guest.host().SeenAs(lab.Inside4))

	// The hub has been made under the identity that now loses its right.
	setGuests("")
	assert.Nil(t, member("latecomer", "stranger"), "it has joined a hub whose secret it may not read")
	client.Rekey()
	v.put("secret/keybridge/team/default/vpn", client)
	assert.Regexp(t, `(?s)private key.*cut the tunnel`, d.sync())
	assert.Equal(t, client.Addr4, own.host().SeenAs(lab.Inside4))
	l.RequireUnreached(guest.host(), lab.Call{Addr: lab.Inside4})
	d.awaitEvent("guest", "TunnelCut")
	guest.remove()
	own.remove()
	l.Ctl(lab.AnyCode, "check-unused")
	assert.Empty(t, l.Hubs())
}

// sharing rolls a Deployment whose replicas share their node's key, and has the agent's pod rebuild their hub.
func (c *realCluster) sharing() {
	c.setPolicy("share", JSON{"allowAlso": JSON{"share": true}})
	account := c.lab.Gateway.NewClient()
	c.secretFor("default", "vpn-"+nodeName, account)
	c.until("allowAlso", func() string { return c.onNode("cat /etc/keybridge/pinned.json") })
	c.await("created", "run", "admitted", "--dry-run=server", "--image=busybox", "--annotations=keybridge/secret=vpn", "--annotations=keybridge/share=true")
	c.kubectl.do("apply", "-f", c.copyManifests(lab.Root)+"/examples/shared.yaml")
	c.kubectl.do("scale", "deployment/fetcher", "--replicas=2")
	c.rolledOut("default", "deployment/fetcher")
	c.kubectl.do("rollout", "restart", "deployment/fetcher")
	c.rolledOut("default", "deployment/fetcher")
	pods := strings.Fields(c.await(`^\S+\n\S+$`, "get", "pods", "-l", "app=fetcher", "-o", "name"))
	for _, pod := range pods {
		c.seenAs(pod, account.Addr4)
	}
	assert.Equal(c.t, "1\n", c.onNode("ls /run/keybridge/_hub | wc -l"))

	require.Empty(c.t, c.onNode("umount -l /run/keybridge/_hub/*/netns")) // The agent may have it open.
	c.await("made its namespace anew", "logs", "-n", system, "daemonset/keybridge", "-c", "agent")
	for _, pod := range pods {
		c.seenAs(pod, account.Addr4)
	}
	c.kubectl.do("delete", "deployment/fetcher")
}

// hubIsGone comes over a minute after [realCluster.sharing].
func (c *realCluster) hubIsGone() {
	c.until("^$", func() string {
		return c.onNode("ls /run/keybridge/_hub; ip -o link | grep kbh; nft list tables | grep _hub; true")
	})
}
