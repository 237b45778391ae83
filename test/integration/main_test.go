// Package integration runs the built plugin through libcni, in real namespaces with real
// packets. The network is drawn in package lab.
//
// They run on the userspace engine. Under make e2e, those that test/e2e/kernel_test.go lists run
// again on the kernel engine, in a virtual machine.
package integration

import (
	"log"
	"os"
	"testing"

	"github.com/keybridge-cni/keybridge/test/lab"
)

type JSON = lab.JSON

const vpn = "KEYBRIDGE_SECRET=vpn"

// allowAll lets a job set everything.
var allowAll = JSON{"allow": JSON{
	"secret": true, "mtu": true, "bypass": true, "dns": true, "inbound": true, "vlan": true, "ips": true, "mac": true,
	"wait": true, "probe": true, "failover": true, "status": true, "forward": true, "zones": true, "servers": true, "order": true,
	"share": true,
}}

// sharedKeys lets workloads take a key from each other, for the tests in which several have the same file.
var sharedKeys = JSON{"tunnel": JSON{"engine": lab.Engine, "refuseSharedKey": false}}

func TestMain(m *testing.M) {
	lab.Enter()
	if err := lab.OverlayEtc(lab.Scratch + "/etc"); err != nil {
		log.Fatal("cannot give the lab an /etc of its own: ", err)
	}
	os.Exit(m.Run())
}

// newLab also lets the test run beside others, since each lab is a world of its own.
func newLab(t *testing.T) *lab.Lab {
	t.Helper()
	t.Parallel()
	return lab.New(t)
}

func split(c *lab.Client) { c.AllowedIPs = lab.SplitTunnel }
func withDNS(c *lab.Client) {
	c.Extra = "DNS = " + lab.Gateway4 + ", " + lab.Gateway6 + ", corp.example"
}
