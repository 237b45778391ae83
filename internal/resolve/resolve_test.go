package resolve_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

const annotations = `"io.kubernetes.cri.pod-annotations"`

func parse(t *testing.T, keys string) *config.Config {
	t.Helper()
	c, err := config.Parse([]byte(`{"cniVersion":"1.1.0","name":"n",` + keys + `}`))
	require.NoError(t, err)
	return c
}

// decide runs the steps before the store, for a workload "web" with index 0.
func decide(t *testing.T, keys, cniArgs string) (*resolve.Workload, error) {
	t.Helper()
	return decideUnder(t, parse(t, keys), cniArgs)
}

// decideAlone is decide for a setting of the tunnel's that is given without a secret.
func decideAlone(t *testing.T, keys, cniArgs string) (*resolve.Workload, error) {
	t.Helper()
	c := parse(t, keys)
	c.MayLackSecret = true
	return decideUnder(t, c, cniArgs)
}

func decideUnder(t *testing.T, c *config.Config, cniArgs string) (*resolve.Workload, error) {
	t.Helper()
	args, err := resolve.ParseArgs(cniArgs)
	require.NoError(t, err)
	p, err := resolve.MergeSettings(&c.Policy, args, c.Annotations)
	if err != nil || p.Values.Secret == "" {
		return p, err
	}
	return p, p.Locate(identity.Identity{Namespace: "team", Workload: "web", Group: "a;b", Index: "0"})
}

func TestEverySettingFromEverySource(t *testing.T) {
	values := map[string][5]string{
		"secret": {"a", "b", "c", "d", "e"}, "mtu": {"1301", "1302", "1303", "1304", "1305"},
		"dns": {"keep", "tunnel", "keep", "tunnel", "keep"}, "inbound": {"1/tcp", "2/tcp", "all", "4/udp", "5-6/tcp"},
		"wait": {"1s", "2s", "3s", "0", "500ms"}, "status": {"1", "2", "3", "4", "5"},
		"failover": {"1s", "off", "10m", "4s", "1500ms"},
		"probe":    {"10.0.0.1:1", "10.0.0.1:2", "10.0.0.1:3", "10.0.0.1:4", "[fd00::1]:5"},
		"forward":  {"natpmp", "natpmp:2", "natpmp@10.0.0.3", "natpmp:4@10.0.0.4", "natpmp:5"},
		"zones":    {"a@10.0.0.1", "b.@10.0.0.1:2", "C@fd00::3", "d@[fd00::4]:4", "e@10.0.0.5,f@10.0.0.5"},
		"vlan":     {"1", "2", "3", "4", "5"}, "ips": {"10.0.0.1", "10.0.0.2", "10.0.0.3", "10.0.0.4/8", "fd00::5"},
		"mac": {"02:00:00:00:00:01", "02:00:00:00:00:02", "02:00:00:00:00:03", "02:00:00:00:00:04", "02:00:00:00:00:05"},
	}
	sources := []settings.Source{"defaults", "annotation", "CNI_ARGS", "args.cni", "runtimeConfig"}
	for name, v := range values {
		arg, nested := "KEYBRIDGE_"+strings.ToUpper(name), `"keybridge":{"`+name+`":%q}`
		if name == "ips" || name == "mac" {
			arg, nested = strings.ToUpper(strings.TrimSuffix(name, "s")), `"`+name+`":%q`
		}
		for top, source := range sources {
			texts := [5]string{
				fmt.Sprintf(`%q:%q`, name, v[0]), fmt.Sprintf(`"keybridge/%s":%q`, name, v[1]), arg + "=" + v[2],
				fmt.Sprintf(nested, v[3]), fmt.Sprintf(nested, v[4]) + ",",
			}
			clear(texts[top+1:])
			p, err := decideAlone(t, fmt.Sprintf(`"delegate":{},"allow":{%q:true},"defaults":{%s},"args":{"cni":{%s}},"runtimeConfig":{%s%s:{%s}}`,
				name, texts[0], texts[3], texts[4], annotations, texts[1]), texts[2])
			require.NoError(t, err, "%s from %s", name, source)
			require.Len(t, p.Settings, 1)
			assert.Equal(t, v[top], p.Settings[0].Value)
			assert.Equal(t, source, p.Settings[0].Source)
			assert.Len(t, p.Settings[0].Overrode, top)
		}
	}
}

func TestJobsBypassAddsToTheOperators(t *testing.T) {
	p, err := decideAlone(t, `"allow":{"bypass":true},"defaults":{"bypass":"10.1.0.0/16"},"args":{"cni":{"keybridge":{"bypass":["10.3.0.0/16"]}}},
		"runtimeConfig":{"keybridge":{"bypass":["10.4.0.0/16"]}}`, "KEYBRIDGE_BYPASS=10.2.0.0/16")
	require.NoError(t, err)
	assert.Equal(t, "[10.4.0.0/16 10.3.0.0/16]", fmt.Sprint(p.Values.Bypass))
}

func TestPolicy(t *testing.T) {
	const bridge = `"delegate":{},`
	tests := []struct {
		name, keys, args string
		want             fault.Code
	}{
		{"default", `"delegate":{}`, "KEYBRIDGE_SECRET=a;KEYBRIDGE_DNS=keep;KEYBRIDGE_MTU=1300;KEYBRIDGE_INBOUND=all;IP=10.0.0.1;MAC=02:00:00:00:00:01", 0},
		{"default, vlan", `"delegate":{}`, "KEYBRIDGE_VLAN=1", 100},
		{"forced tunnel, secret", `"defaults":{"secret":"a"}`, "KEYBRIDGE_SECRET=b", 100},
		{"forced tunnel, dns", `"defaults":{"secret":"a"}`, "KEYBRIDGE_DNS=keep", 100},
		{"allow replaces the default", `"allow":{"secret":true}`, "KEYBRIDGE_MTU=1300", 100},
		{"an overridden value still counts", `"allow":{},"runtimeConfig":{"keybridge":{"mtu":1400}}`, "KEYBRIDGE_MTU=1300", 100},
		{"runtimeConfig is trusted", `"allow":{},"runtimeConfig":{"keybridge":{"secret":"a"}}`, "", 0},
		{"pattern", `"allow":{"secret":["vpn-*"]}`, "KEYBRIDGE_SECRET=vpn-{index}", 0},
		{"outside the pattern", `"allow":{"secret":["vpn-*"]}`, "KEYBRIDGE_SECRET=db", 100},
		{"outside the pattern once expanded", `"allow":{"secret":["vpn-*"]}`, "KEYBRIDGE_SECRET={workload}", 100},
		{"own name", `"allow":{"secret":["{workload}.*"]}`, "KEYBRIDGE_SECRET=web.vpn", 0},
		{"another's name", `"allow":{"secret":["{workload}.*"]}`, "KEYBRIDGE_SECRET=db.vpn", 100},
		{"placeholder that is no name", `"allow":{"secret":true}`, "KEYBRIDGE_SECRET={group}", 100},
		{"bypass across two bounds", `"defaults":{"secret":"a"},"allow":{"bypass":["10.0.0.0/9","10.128.0.0/9"]}`, "KEYBRIDGE_BYPASS=10.0.0.0/8", 0},
		{"bypass wider than its bound", `"allow":{"bypass":["10.0.0.0/9"]}`, "KEYBRIDGE_BYPASS=10.0.0.0/8", 100},
		{"empty bound", `"allow":{"bypass":[]}`, "KEYBRIDGE_BYPASS=10.0.0.0/8", 100},
		{"one address outside", bridge + `"allow":{"ips":["10.0.0.0/24"]}`, "IP=10.0.0.1/8,10.0.1.1", 100},
		{"vlan in a range", bridge + `"allow":{"vlan":[5,"10-20"]}`, "KEYBRIDGE_VLAN=20", 0},
		{"vlan outside", bridge + `"allow":{"vlan":[5,"10-20"]}`, "KEYBRIDGE_VLAN=21", 100},
		{"the operator's vlan on a gateway", `"delegate":{"isGateway":true},"defaults":{"vlan":5}`, "", 0},
		{"chained, vlan", `"allow":{"vlan":true}`, "KEYBRIDGE_VLAN=5", 7},
		{"chained, addresses are left alone", `"allow":{}`, "IP=10.0.0.1;MAC=02:00:00:00:00:01", 0},
		{"pod without an orchestrator", `"allow":{"secret":true}`, "KEYBRIDGE_SECRET=a;K8S_POD_UID=1", 7},
		{"pod without a secret", `"allow":{}`, "K8S_POD_UID=1", 0},
		{"explicit none", `"orchestrator":{"type":"none"}`, "KEYBRIDGE_SECRET=a;NOMAD_ALLOC_ID=1", 0},
		{"podman's pod name", `"allow":{"secret":true}`, "KEYBRIDGE_SECRET=a;K8S_POD_NAME=web", 0},
		{"guard annotation", `"runtimeConfig":{` + annotations + `:{"keybridge/guard":"false","other/x":""}}`, "", 0},
		{"empty annotation", `"runtimeConfig":{` + annotations + `:{"keybridge/secret":""}}`, "", 7},
		{"annotation with a dot", `"runtimeConfig":{` + annotations + `:{"keybridge.secret":"a"}}`, "", 7},
		{"annotation with a mistyped prefix", `"runtimeConfig":{` + annotations + `:{"keybrige/secret":"a"}}`, "", 7},
		{"annotation with a domain", `"runtimeConfig":{` + annotations + `:{"keybridge.io/secret":"a"}}`, "", 7},
		{"others' annotations", `"runtimeConfig":{` + annotations + `:{"keybridge.example.com/owner":"a","keyring/secret":"b"}}`, "", 0},
		{"a tunnel's setting without a secret", `"delegate":{}`, "KEYBRIDGE_WAIT=5s", 7},
		{"the same as an annotation", `"runtimeConfig":{` + annotations + `:{"keybridge/wait":"5s"}}`, "", 7},
		{"the same under a forced tunnel", `"defaults":{"secret":"a"}`, "KEYBRIDGE_WAIT=5s", 0},
		{"the operator's defaults without a secret", `"defaults":{"wait":"5s","bypass":["10.0.0.0/8"]}`, "", 0},
		{"an interface's setting without a secret", `"delegate":{}`, "IP=10.0.0.1", 0},
		{"annotation in another case", `"runtimeConfig":{` + annotations + `:{"Keybridge/secret":"a"}}`, "", 7},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, err := decide(t, tt.keys, tt.args)
			if tt.want == 0 {
				require.NoError(t, err)
			} else {
				assert.Equal(t, tt.want, fault.CodeOf(err), "%v", err)
			}
		})
	}
}

func TestDelegateCall(t *testing.T) {
	const keys = `"delegate":{"mtu":9000,"big":12345678901234567890},"allow":{"vlan":true,"ips":true},
		"runtimeConfig":{"portMappings":[],"secrets":{"a":"forged"},` + annotations + `:{"note":"private"}}`
	p, err := decide(t, keys, "KEYBRIDGE_VLAN=7;IP=10.0.0.2")
	require.NoError(t, err)
	data, err := json.Marshal(parse(t, keys).Delegate.Call(p.Values, p.Args).Config)
	require.NoError(t, err)
	assert.JSONEq(t, `{"big":12345678901234567890,"cniVersion":"1.1.0","mtu":9000,"name":"n","runtimeConfig":{"ips":["10.0.0.2"],"portMappings":[]},"type":"bridge","vlan":7}`, string(data))
	assert.Contains(t, string(data), "12345678901234567890")
}

func file(address, dns, allowed string) string {
	return "[Interface]\nPrivateKey = dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=\nAddress = " + address + "\nDNS = " + dns +
		"\n[Peer]\nPublicKey = 3p7bfXt9wbTTW2HC7OQ1Nz+DQ8hbeGdNrfx+FG+IK08=\nEndpoint = 192.0.2.2:51820\nAllowedIPs = " + allowed
}

func TestWireGuardField(t *testing.T) {
	good := file("10.0.0.2", "", "0.0.0.0/0")
	for want, fields := range map[fault.Code][]map[string]string{
		0:   {{"wireguard": good, "a.conf": ""}, {"wg0.conf": good, "notes": ""}, {"a.conf": "", "b.conf": good}},
		101: {{}, {good: ""}},
		102: {{"a.conf": "", "b.conf": ""}, {good + ".conf": good}},
	} {
		for _, f := range fields {
			_, _, err := (&resolve.Lookup{Field: "wireguard"}).Propose("wg0", store.Item{Secret: secret.New(f)}, settings.Values{})
			if want == 0 {
				require.NoError(t, err)
				continue
			}
			assert.Equal(t, want, fault.CodeOf(err))
			assert.NotContains(t, err.Error(), "dwdtCn")
		}
	}
}

// TestProtectedDestinations holds the set arithmetic against the rule as the manual words it.
func TestProtectedDestinations(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	addr := func() netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, byte(random.IntN(256))}) }
	prefixes := func(n int) (list []netip.Prefix) {
		for range n {
			list = append(list, netip.PrefixFrom(addr(), 25+random.IntN(8)))
		}
		return list
	}
	covers := func(list []netip.Prefix, a netip.Addr) bool {
		return slices.ContainsFunc(list, func(p netip.Prefix) bool { return p.Contains(a) })
	}
	for range 300 {
		allowed, bypass, own, server := prefixes(5), prefixes(3), prefixes(1), addr()
		text := file(own[0].String(), server.String(), strings.Trim(fmt.Sprint(allowed), "[]"))
		proposal, _, err := (&resolve.Lookup{Field: "f"}).Propose("wg0", store.Item{Secret: secret.New(map[string]string{"f": text})}, settings.Values{Bypass: bypass})
		if err != nil {
			require.ErrorContains(t, err, "leaves the tunnel nothing")
			continue
		}
		tunnel := proposal.Spec.Servers[0]
		require.Equal(t, covers(allowed, server), len(tunnel.DNS) == 1)
		for last := range 256 {
			a := netip.AddrFrom4([4]byte{10, 0, 0, byte(last)})
			want := covers(allowed, a) && (!covers(bypass, a) || covers(own, a) || a == server)
			require.Equal(t, want, covers(proposal.Spec.Protected, a), "%s with %v less %v", a, allowed, bypass)
			require.Equal(t, want, covers(tunnel.Routed, a))
		}
	}
}
