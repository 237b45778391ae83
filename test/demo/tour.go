package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const addCommand = " cnitool add keybridge " + workloadPath

// tour checks each thing that it says, so the demo is a test too.
func (d *demo) tour() {
	d.say("A node (%s), a stock WireGuard gateway and a server stand in throwaway namespaces.\n"+
		"The provider's file is $SECRETS/default/vpn.conf, and the network's default MTU is 1400.", lab.Node4)

	d.say("Without a secret, a workload is bridged, and the server sees the node.")
	d.run(strings.TrimSpace(addCommand)+" >/dev/null", "")
	d.run(callName, "sees "+lab.Node4)
	d.run("cnitool del keybridge "+workloadPath, "")

	d.say("A mistyped argument is refused. It does not start the workload in clear.")
	d.fail("CNI_ARGS='IgnoreUnknown=1;KEYBRIDGE_SECRT=vpn'"+addCommand, "did you mean KEYBRIDGE_SECRET")

	d.say("With a secret, the server sees the tunnel's address. The job's MTU overrides the default.")
	d.InClear()
	d.run("CNI_ARGS='KEYBRIDGE_SECRET=vpn;KEYBRIDGE_MTU=1300'"+addCommand+" >/dev/null", "")
	d.run(callName, "sees "+d.client.Addr4+", over a link with MTU 1300")

	d.say("The operator sees the tunnel, and no secret.")
	d.run("keybridgectl list", d.client.Key.PublicKey().String())

	d.say("The provider hands out a new key. sync applies it, and an open connection survives.")
	conn, _, err := d.workload.Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(d, err)
	d.client.Rekey()
	d.Store("vpn", d.client.File())
	d.run("keybridgectl sync", "private key")
	lab.RequireEcho(d, conn, 1000)
	require.NoError(d, conn.Close())
	d.run("keybridgectl list", d.client.Key.PublicKey().String())

	d.say("The secret becomes a folder with two servers, and the agent runs. The first server dies.")
	spare := d.NewGateway()
	d.StoreServers("vpn", d.client, spare.NewClient())
	require.NoError(d, os.Remove(d.Path("secrets", "default", "vpn.conf")))
	d.run("keybridgectl sync", "")
	fmt.Println("  $ keybridgectl agent &")
	stopAgent := d.Node.Start(exec.Command(filepath.Join(lab.Bin, "keybridgectl"), "agent"))
	d.Gateway.Stop()
	died := time.Now()
	d.workload.AwaitSeenAs(lab.Inside4, spare.Endpoint)
	fmt.Printf("  the tunnel works again after %s\n", time.Since(died).Round(time.Second))
	d.run(callName, "sees "+spare.Endpoint)
	d.run("keybridgectl list", "001.conf")
	stopAgent()

	d.say("The tunnel's link is deleted. Traffic stops, and does not go around.")
	d.workload.DeleteLink("wg0")
	d.fail(callName, "no route to host")
	inClear := d.InClear()
	fmt.Printf("  packets that left the node in clear since ADD: %d\n", inClear)
	require.Zero(d, inClear)

	d.say("DEL leaves no lease, link, rule, record or process.")
	d.run("cnitool del keybridge "+workloadPath, "")
	d.RequireClean(&lab.Workload{Host: d.workload})
	d.tickets()
	fmt.Println("\nTo try it by hand: make demo-shell")
}

func (d *demo) tickets() {
	g := d.NewTicketGateway().Start()
	d.say("With keybridge-gateway, nobody makes keys. Its profile billing leaves from %s.\n"+
		"The network lists it in gateways, and three replicas share one ticket.", g.Source4)
	conflist, err := os.ReadFile(d.Path("net.d", "keybridge.conflist"))
	require.NoError(d, err)
	d.WriteFile("net.d/keybridge.conflist", strings.Replace(string(conflist), `"masquerade"`, strings.Trim(lab.Encode(lab.Listed(g)), "{}")+`, "masquerade"`, 1))
	fmt.Println("  gateway$ keybridge-gateway ticket billing >$SECRETS/default/billing.conf")
	d.Store("billing", g.Ticket("billing"))
	for i := range 3 {
		replica := lab.NewHost(d, fmt.Sprint(workloadPath, "-", i))
		d.run("CNI_ARGS=KEYBRIDGE_SECRET=billing cnitool add keybridge "+replica.Path+" >/dev/null", "")
		d.run(callName+" "+replica.Path, "sees "+g.Source4)
	}
	fmt.Println("  gateway$ keybridge-gateway list")
	for line := range strings.Lines(g.Ctl(0, "list")) {
		fmt.Print("  ", line)
	}
	require.Len(d, g.List().Leases, 3)
}

func (*demo) say(format string, args ...any) { fmt.Printf("\n"+format+"\n", args...) }

func (d *demo) run(line, want string)  { require.NoError(d, d.show(line, want)) }
func (d *demo) fail(line, want string) { require.Error(d, d.show(line, want)) }

// show runs a command line on the node, and prints it with its output.
func (d *demo) show(line, want string) error {
	fmt.Println("  $", line)
	output, err := d.Node.Run(exec.Command("sh", "-c", line))
	// cnitool follows every error with its usage.
	output, _, _ = strings.Cut(output, "Usage:")
	for text := range strings.Lines(output) {
		fmt.Print("  ", text)
	}
	require.Contains(d, output, want)
	return err
}
