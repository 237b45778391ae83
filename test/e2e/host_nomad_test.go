//go:build e2e && peers

package e2e

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

// nomadOfTheHost is a server and a client in one, with the two settings that the guide asks for.
const nomadOfTheHost = `server {
  enabled = true
  bootstrap_expect = 1
}
client {
  enabled = true
  cpu_total_compute = 8000
  cni_path = "/opt/cni/bin:/usr/lib/cni"
  options { "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean" }
}
`

const nomadsUnit = `[Service]
ExecStart=nomad agent -config /mnt/nomad.hcl
KillMode=process
KillSignal=SIGINT
`

// TestPeersNomadGuide runs the guide with the real sudo and systemd, and with Docker's rules on the client.
// It is outside CI, since Nomad takes minutes in an emulated machine. [TestNomadGuide] runs the same commands in namespaces.
func TestPeersNomadGuide(t *testing.T) {
	const management = "11111111-2222-3333-4444-555555555555"
	const withToken = "export NOMAD_TOKEN=" + management + "\n"
	h := &busyHost{realHost: newRealHost(t)}
	h.share("nomad", command(t, "nomad").Path)
	h.share("nomad.hcl", h.lab.WriteFile("servers/nomad.hcl", fmt.Sprintf(nomadCommon, "/opt/nomad")+nomadOfTheHost))
	h.share("nomad.service", h.lab.WriteFile("servers/nomad.service", nomadsUnit))
	h.share("keybridge.tar.gz", packaged(t, "keybridge-*-linux-amd64.tar.gz"))

	h.step("boot", h.prepare)
	h.step("installation.md", h.install)
	h.step("a cluster with ACLs", func() {
		h.do(`tar -xzf /mnt/keybridge.tar.gz -C ~tester --strip-components 1 keybridge/deploy keybridge/conflist
			install /mnt/nomad /usr/local/bin/; cp /mnt/nomad.service /etc/systemd/system/; systemctl start nomad
			until echo ` + management + ` | nomad acl bootstrap -; do sleep 5; systemctl is-active nomad; done`)
	})
	h.step("guide-nomad.md", func() {
		for _, b := range blocksOf(t, "guide-nomad.md") {
			b.commands = withToken + b.commands
			h.followBlock(b)
			h.do(withToken + "until nomad node status | grep -w ready; do sleep 2; systemctl is-active nomad; done")
		}
		h.do("keybridgectl doctor")
		h.requireNoLeak()
	})
	h.step("the job stops", func() {
		h.do(withToken + "nomad job stop hello")
		h.until(func() string { return h.do("find /run/keybridge -name record.json") })
		assert.NotContains(t, h.do("nft list tables"), "keybridge")
	})
}
