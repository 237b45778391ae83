package integration

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/nftables"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestEverySpecVersion(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	for _, version := range []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"} {
		for _, plugins := range [][]JSON{{l.Plugin()}, {l.Bridge(), l.Plugin(JSON{"delegate": nil})}} {
			network := l.Conflist(lab.Encode(JSON{"cniVersion": version, "name": "lab", "plugins": plugins}))
			w := l.Workload("IgnoreUnknown=1", vpn)
			assert.Len(t, network.MustAdd(w).IPs, 2, version)
			assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4), version)
			if version >= "0.4.0" {
				require.NoError(t, network.Check(w), version)
			}
			require.NoError(t, network.Del(w), version)
			l.RequireClean(w)
			client.Rekey() // The gateway ignores handshakes of one key that come too close together.
			l.Store("vpn", client.File())
		}
	}
	_, err := l.Call(l.Network().Command("ADD", l.Workload(), JSON{"cniVersion": "0.2.0"}))
	lab.RequireCode(t, err, 1)
}

func TestVersionAndBanner(t *testing.T) {
	l := newLab(t)
	reply, err := l.Call(l.Network().Command("VERSION", nil))
	require.NoError(t, err)
	assert.JSONEq(t, `{"cniVersion":"1.1.0","supportedVersions":["0.3.0","0.3.1","0.4.0","1.0.0","1.1.0"]}`, string(reply))

	// Nomad runs each plugin without variables when it starts.
	banner, err := l.Node.Run(exec.Command(filepath.Join(lab.Bin, "keybridge")))
	require.NoError(t, err)
	assert.Regexp(t, `^CNI keybridge plugin \S+\n`, banner)
}

func TestMasquerade(t *testing.T) {
	l := newLab(t)
	network := l.Network()
	first, second := network.Attach(), l.Workload()
	neighbour := network.MustAdd(second).IPs[0].Address.IP.String()
	assert.Equal(t, lab.Node4, first.SeenAs(lab.Outside4))
	assert.Equal(t, lab.Node6, first.SeenAs(lab.Outside6))
	second.Serve(neighbour, lab.Port)
	assert.Equal(t, "10.88.0.2", first.SeenAs(neighbour), "traffic inside the subnet is not translated")
	assert.Nil(t, first.Link("wg0"))

	var rules []*nftables.Rule
	l.Node.Must(func() (err error) {
		table := &nftables.Table{Family: nftables.TableFamilyINet, Name: "keybridge-masquerade-lab"}
		rules, err = new(nftables.Conn).GetRules(table, &nftables.Chain{Name: "postrouting"})
		return err
	})
	assert.Len(t, rules, 2, "a rule for each subnet, not for each workload")

	l.Node.FlushFirewall()
	require.NoError(t, network.Check(first))
	assert.Contains(t, l.Printed(), "masquerade rule is missing")
	third := network.Attach()
	require.NoError(t, network.Del(second))
	require.NoError(t, network.Del(third))
	assert.Equal(t, lab.Node4, first.SeenAs(lab.Inside4), "the next ADD has restored the rule, and DELs of others keep it")
	require.NoError(t, network.Del(first))
	l.RequireClean(first, second, third)
}

func TestDelegateAndPrevResultAreMerged(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn")
	l.Script("earlier", `[ "$CNI_COMMAND" != ADD ] || echo '{"cniVersion":"1.1.0","interfaces":[{"name":"x0","sandbox":"'$CNI_NETNS'"}],"ips":[{"address":"10.1.0.2/24","interface":0}]}'`)
	// A later plugin adds an address that is not on the interface.
	l.Script("later", `[ "$CNI_COMMAND" != ADD ] || sed 's/.*"prevResult"://; s/,"type":"later"}$//; s|"ips":\[|&{"address":"10.2.0.2/24"},|'`)
	network, w := l.Chain(JSON{"type": "earlier"}, l.Plugin(), JSON{"type": "later"}), l.Workload(vpn)
	result := network.MustAdd(w)
	require.Len(t, result.IPs, 4)
	assert.Equal(t, "x0", result.Interfaces[*result.IPs[1].Interface].Name)
	assert.Equal(t, "eth0", result.Interfaces[*result.IPs[2].Interface].Name)

	before := l.Leftovers(w)
	require.NoError(t, network.Check(w))
	assert.Equal(t, before, l.Leftovers(w))
}

// spy puts a script before the real bridge, and returns what it was given for a verb.
func spy(l *lab.Lab) func(verb string) (config JSON, args string) {
	l.Script("bridge", `printf %s "$CNI_ARGS" >`+l.Path("args-$CNI_COMMAND")+`; tee `+l.Path("stdin-$CNI_COMMAND")+` | `+lab.Tools+`/bridge`)
	return func(verb string) (config JSON, args string) {
		stdin, err := os.ReadFile(l.Path("stdin-" + verb))
		require.NoError(l, err)
		require.NoError(l, json.Unmarshal(stdin, &config))
		text, err := os.ReadFile(l.Path("args-" + verb))
		require.NoError(l, err)
		return config, string(text)
	}
}

func TestDelegateGetsMergedValues(t *testing.T) {
	l := newLab(t)
	given := spy(l)
	l.Secret("vpn")
	network := l.Network(JSON{
		"capabilities": JSON{"mac": true},
		"defaults":     JSON{"ips": []string{"10.88.0.50"}, "mtu": 1300},
		"args":         JSON{"cni": JSON{"ips": []string{"10.88.0.70"}, "labels": "kept", "keybridge": JSON{"mtu": 1340}}},
	})
	w := l.Workload("IgnoreUnknown=1", "NOTE=x=y", "TEAM=blue", "IP=10.88.0.60", "MAC=02:00:00:00:00:01", "KEYBRIDGE_MTU=1320", vpn)
	w.CapabilityArgs = JSON{"mac": "02:00:00:00:00:02"}
	result := network.MustAdd(w)

	assert.Equal(t, "10.88.0.70", result.IPs[0].Address.IP.String())
	assert.Equal(t, "02:00:00:00:00:02", w.Link("eth0").Attrs().HardwareAddr.String())
	assert.Equal(t, 1340, w.Link("wg0").Attrs().MTU)
	config, args := given("ADD")
	assert.Equal(t, "IgnoreUnknown=1;TEAM=blue", args)
	assert.Equal(t, JSON{"cni": JSON{"labels": "kept"}}, config["args"])
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func TestPassSecrets(t *testing.T) {
	l := newLab(t)
	given := spy(l)
	const token = `hunter2 "quoted" <c2VjcmV0>=`
	l.WriteFile("secrets/default/api/token", token)
	l.WriteFile("secrets/default/api/other", "not passed")
	network := l.Network(JSON{"passSecrets": []string{"token"}, "tunnel": JSON{"engine": "none"}})
	w := network.Attach("KEYBRIDGE_SECRET=api")
	config, _ := given("ADD")
	assert.Equal(t, JSON{"secrets": JSON{"token": token}}, config["runtimeConfig"])
	assert.Nil(t, w.Link("wg0"))
	record, err := os.ReadFile(l.Path("state", "lab", w.ContainerID+":eth0", "record.json"))
	require.NoError(t, err)
	assert.NotContains(t, string(record), "hunter2")

	require.NoError(t, network.Check(w))
	require.NoError(t, network.Del(w))
	for _, verb := range []string{"CHECK", "DEL"} {
		config, _ = given(verb)
		assert.NotContains(t, config, "runtimeConfig", verb)
	}

	l.Script("bridge", `[ "$CNI_COMMAND" = DEL ] || { cat >&2; exit 1; }`)
	_, err = network.Add(w)
	require.ErrorContains(t, err, "[REDACTED]")
	assert.NotContains(t, l.Printed(), "hunter2")
}

func TestRefusalsChangeNothing(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	l.Store("short", strings.Replace(client.File(), client.Key.String(), client.Key.String()[1:], 1))
	l.WriteFile("secrets/default/fields/notes", "")
	tests := []struct {
		name, args string
		config     JSON
		code       uint
		says       string
	}{
		{"mistyped argument", "IgnoreUnknown=1;KEYBRIDGE_SECRT=vpn", nil, 4, "did you mean KEYBRIDGE_SECRET"},
		{"trailing semicolon", vpn + ";", nil, 4, "pair 2"},
		{"path in a name", "KEYBRIDGE_SECRET=../vpn", nil, 4, "name must start with"},
		{"wrong type", "", JSON{"masquerade": "yes"}, 6, "masquerade"},
		{"near miss", "", JSON{"requireSecrets": true}, 7, "did you mean requireSecret"},
		{"no delegate or prevResult", "", JSON{"delegate": nil}, 7, "neither"},
		{"missing delegate", "", JSON{"delegate": JSON{"type": "absent"}}, 7, "not in CNI_PATH"},
		{"missing IPAM", "", JSON{"delegate": JSON{"ipam": JSON{"type": "absent"}}}, 7, "not in CNI_PATH"},
		{"orchestrator forgotten", vpn + ";NOMAD_ALLOC_ID=1", nil, 7, "orchestrator"},
		{"malformed annotation", "", JSON{"runtimeConfig": JSON{"io.kubernetes.cri.pod-annotations": JSON{"keybridge/secrets": "vpn"}}}, 7, "did you mean keybridge/secret"},
		{"job's vlan on a gateway", "KEYBRIDGE_VLAN=10", allowAll, 7, "not a gateway"},
		{"not allowed", vpn + ";KEYBRIDGE_BYPASS=0.0.0.0/0", nil, 100, "does not allow"},
		{"secret required", "", JSON{"requireSecret": true}, 100, "requires a secret"},
		{"placeholder without a value", "KEYBRIDGE_SECRET=vpn-{index}", nil, 100, "{index} has no value"},
		{"no such secret", "KEYBRIDGE_SECRET=other", nil, 101, "default/other.conf"},
		{"no such field", "KEYBRIDGE_SECRET=fields", nil, 101, `["notes"]`},
		{"short key", "KEYBRIDGE_SECRET=short", nil, 102, "line 2: PrivateKey"},
		{"dns without a server", vpn + ";KEYBRIDGE_DNS=tunnel", nil, 102, "no DNS server"},
	}
	w := l.Workload()
	for _, tt := range tests {
		cmd := l.Network(tt.config).Command("ADD", w)
		cmd.Env = append(cmd.Env, "CNI_ARGS="+tt.args)
		_, err := l.Call(cmd)
		require.Error(t, err, tt.name)
		lab.RequireCode(t, err, tt.code, tt.says)
		assert.NoDirExists(t, l.Path("state"), tt.name)
		assert.Nil(t, l.Node.Link("kb0"), tt.name)

		cmd = l.Network(tt.config).Command("DEL", w)
		cmd.Env = append(cmd.Env, "CNI_ARGS="+tt.args)
		_, err = l.Call(cmd)
		require.NoError(t, err, "DEL after %s", tt.name)
		require.NoError(t, errors.Join(os.Remove(l.Path("state", ".turns")), os.Remove(l.Path("state"))), "all that DEL has made")
	}
	l.RequireClean(w)
}

func TestSettingWithoutASecretIsRefused(t *testing.T) {
	l := newLab(t)
	network := l.Network(JSON{"defaults": JSON{"mtu": 1300}})
	w := l.Workload("KEYBRIDGE_WAIT=5s")
	_, err := network.Add(w)
	lab.RequireCode(t, err, 7, "sets [wait] but no secret", "KEYBRIDGE_SECRET")
	l.RequireClean(w)
	assert.Equal(t, lab.Node4, network.Attach().SeenAs(lab.Inside4), "the operator's defaults refuse nobody")
}

func TestWarnings(t *testing.T) {
	l := newLab(t)
	l.Secret("vpn", func(c *lab.Client) { c.Extra = "PostUp = touch " + l.Path("hook") })
	network := l.Network(sharedKeys, JSON{"logFile": l.Path("log"), "logLevel": "warn"})
	network.Attach(vpn)
	network.Attach(vpn)
	log, err := os.ReadFile(l.Path("log"))
	require.NoError(t, err)
	assert.Regexp(t, `line 4: PostUp: .*bypass`, string(log))
	assert.NoFileExists(t, l.Path("hook"))
	assert.Equal(t, 1, strings.Count(string(log), "set share for both"), "the second replica on one key")
	assert.Empty(t, l.Printed())
}

func TestStatus(t *testing.T) {
	l := newLab(t)
	require.NoError(t, l.Network().Status(), "with no store at all")
	assert.NoDirExists(t, l.Path("state"))
	lab.RequireCode(t, l.Network(JSON{"delegate": JSON{"type": "absent"}}).Status(), 50, "absent")
	lab.RequireCode(t, l.Network(JSON{"stateDir": l.WriteFile("file", "") + "/state"}).Status(), 50, "state folder")
	l.Script("bridge", `echo '{"code":51,"msg":"no uplink"}'; exit 1`)
	lab.RequireCode(t, l.Network().Status(), 51, "no uplink")
}

func TestGC(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	l.Secret("other")
	network := l.Network(sharedKeys)
	kept, stale, vanished := network.Attach(vpn), network.Attach("KEYBRIDGE_SECRET=other"), network.Attach("KEYBRIDGE_SECRET=other")
	vanished.Destroy()
	l.WriteFile("leases/lab/10.88.9.9", "from-before-a-reboot\r\neth0")

	_, err := l.Call(network.Command("GC", nil))
	require.NoError(t, err)
	assert.Len(t, l.Leases(), 7, "without a list nothing is removed")

	require.NoError(t, network.GC(kept))
	assert.Equal(t, []string{"10.88.0.2", "fd88::2"}, l.Leases())
	assert.Empty(t, stale.Contents())
	assert.Len(t, l.Workers(), 1)
	assert.Equal(t, client.Addr4, kept.SeenAs(lab.Inside4))

	_, err = l.Call(network.Command("GC", nil, JSON{"cni.dev/attachments": json.RawMessage("null")}))
	require.NoError(t, err)
	l.RequireClean(kept, stale)
}
