// Package slips mutates valid input as people do, and requires that each mutation is refused or protects as much as before.
package slips

import (
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/fault"
	gateway "github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/runner/oci"
	"github.com/keybridge-cni/keybridge/internal/settings"
)

const seed, mutations = 29, 1000

// A judge returns what an input protects, or the reason why it is refused.
type judge func(input string) (protection string, err error)

// requireSafe also requires that most mutations are refused, which shows that they are mutations.
func requireSafe(t *testing.T, valid string, judge judge, mutate func(*rand.Rand) string) {
	t.Helper()
	want, err := judge(valid)
	require.NoError(t, err)
	random := rand.New(rand.NewPCG(seed, 0))
	refused := 0
	for range mutations {
		mutated := mutate(random)
		got, err := judge(mutated)
		if err != nil {
			refused++
			continue
		}
		require.Equal(t, want, got, "this is accepted:\n%s", mutated)
	}
	require.Greater(t, refused, mutations/3)
}

func anySlip(document string) func(*rand.Rand) string {
	return func(random *rand.Rand) string {
		text, _, _ := mutate(random, document)
		return text
	}
}

// protectionOf sums up what a network gives a workload with these arguments, and what it would let a job do.
func protectionOf(c *config.Config, cniArgs string) (string, error) {
	args, err := resolve.ParseArgs(cniArgs)
	if err != nil {
		return "", err
	}
	w, err := resolve.MergeSettings(&c.Policy, args, c.Annotations)
	if err != nil {
		return "", err
	}
	v := w.Values
	loosening := settings.Layer{Source: settings.FromCNIArgs, Job: true, Text: map[settings.Name]string{
		settings.Secret: "other", settings.DNS: "keep", settings.Bypass: "198.51.100.0/24", settings.Inbound: "all", settings.Zones: "com@10.0.0.1",
	}}
	return fmt.Sprintln(v.Secret, v.DNS, v.Bypass, v.Zones, v.Inbound, v.Wait, v.Probe, c.RequireSecret, c.RefuseSharedKey,
		len(fault.List(c.Allow.Check([]settings.Layer{loosening}, nil))), c.OrchestratorType, storeOf(c)), nil
}

func storeOf(c *config.Config) string {
	var lookup struct{ Store json.RawMessage }
	_ = json.Unmarshal(c.Raw, &lookup)
	var fields map[string]string
	_ = json.Unmarshal(lookup.Store, &fields)
	return fmt.Sprint(fields)
}

func TestArguments(t *testing.T) {
	c, err := config.Parse([]byte(`{"delegate":{}}`))
	require.NoError(t, err)
	for _, pairs := range [][]string{
		{"IgnoreUnknown=1", "TEAM=blue", "KEYBRIDGE_SECRET=vpn"},
		{"IgnoreUnknown=1", "KEYBRIDGE_SECRET=vpn", "KEYBRIDGE_DNS=tunnel", "K8S_POD_NAME=web", "KEYBRIDGE_WAIT=5s"},
	} {
		requireSafe(t, strings.Join(pairs, ";"), func(text string) (string, error) { return protectionOf(c, text) }, func(random *rand.Rand) string {
			i := 1 + random.IntN(len(pairs)-1)
			key, value, _ := strings.Cut(pairs[i], "=")
			return strings.Join(pairs[:i], ";") + pick(random, []string{
				";" + typo(random, key) + "=" + value,
				";" + typo(random, key) + "=" + value,
				";keybridge/" + strings.ToLower(strings.TrimPrefix(key, "KEYBRIDGE_")) + "=" + value,
				";" + key + "=",
				";" + key + ":" + value,
				";" + pairs[i] + ";" + key + "=keep",
				pick(random, []string{",", " ", "&"}) + pairs[i],
			}) + strings.Join(append([]string{""}, pairs[i+1:]...), ";")
		})
	}
}

func TestAnnotations(t *testing.T) {
	judge := func(annotations string) (string, error) {
		c, err := config.Parse(fmt.Appendf(nil, `{"delegate":{},"runtimeConfig":{%q:%s}}`, config.AnnotationsCapability, annotations))
		if err != nil {
			return "", err
		}
		return protectionOf(c, "")
	}
	for _, valid := range []string{`{"keybridge/secret":"vpn"}`, `{"keybridge/secret":"vpn","keybridge/dns":"tunnel","keybridge/wait":"5s"}`} {
		requireSafe(t, valid, judge, anySlip(valid))
	}
}

var conflists = map[string]string{
	"a secret is required": `{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"keybridge","requireSecret":true,
		"delegate":{"type":"bridge","ipam":{"type":"host-local"}},"allow":{"secret":["vpn"]},"orchestrator":{"type":"none"},
		"store":{"dir":"/srv/secrets","path":"{workload}/{secret}"},"tunnel":{"refuseSharedKey":true},
		"capabilities":{"io.kubernetes.cri.pod-annotations":true}}]}`,
	"a forced tunnel": `{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"keybridge","delegate":{"type":"bridge"},
		"defaults":{"secret":"vpn","dns":"tunnel","wait":"5s","probe":"192.0.2.1:443"},"capabilities":{"portMappings":true}}]}`,
	"the secret in args.cni": `{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"keybridge","delegate":{"type":"bridge"},
		"args":{"cni":{"labels":{"team":"blue"},"keybridge":{"secret":"vpn","dns":"tunnel"}}}}]}`,
	"the secret from the runtime": `{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"keybridge","delegate":{"type":"bridge"},
		"capabilities":{"keybridge":true}}]}`,
	"the secret in an annotation": `{"cniVersion":"1.0.0","name":"n","plugins":[{"type":"keybridge","delegate":{"type":"bridge"},
		"capabilities":{"io.kubernetes.cri.pod-annotations":true}}]}`,
}

// capabilities is what the runtime has for the plugins that declare it.
var capabilities = map[string]json.RawMessage{
	"keybridge": []byte(`{"secret":"vpn"}`), config.AnnotationsCapability: []byte(`{"keybridge/secret":"vpn"}`),
}

func TestConflistsInValidate(t *testing.T) {
	dir := t.TempDir()
	judge := func(text string) (string, error) {
		network, err := conflist.Parse([]byte(text), dir, capabilities)
		if err != nil {
			return "", err
		}
		return protectionOf(network.Config, "")
	}
	for name, valid := range conflists {
		t.Run(name, func(t *testing.T) { requireSafe(t, valid, judge, anySlip(valid)) })
	}
}

// TestConflistsInThePlugin leaves out what libcni never shows a plugin: a repeated key, and whatever stands outside its entry.
func TestConflistsInThePlugin(t *testing.T) {
	judge := func(text string) (string, error) {
		list, err := libcni.NetworkConfFromBytes([]byte(text))
		if err != nil {
			return "", err
		}
		granted := maps.Clone(capabilities)
		maps.DeleteFunc(granted, func(name string, _ json.RawMessage) bool { return !list.Plugins[0].Network.Capabilities[name] })
		entry, err := libcni.InjectConf(list.Plugins[0], map[string]any{"runtimeConfig": granted})
		if err != nil {
			return "", err
		}
		c, err := config.Parse(entry.Bytes)
		if err != nil {
			return "", err
		}
		return protectionOf(c, "")
	}
	for name, valid := range conflists {
		t.Run(name, func(t *testing.T) {
			requireSafe(t, valid, judge, func(random *rand.Rand) string {
				for {
					text, kind, depth := mutate(random, valid)
					if kind != repeated && depth > 1 && !hasRepeat(text) {
						return text
					}
				}
			})
		})
	}
}

// hasRepeat finds a key that has been moved beside another of its name.
func hasRepeat(text string) bool {
	return slices.ContainsFunc(parseNode("", []byte(text)).paths(), func(path []*node) bool {
		parent, n := path[len(path)-2], path[len(path)-1]
		return slices.ContainsFunc(parent.children, func(c *node) bool { return c != n && c.key == n.key })
	})
}

func TestRuntimeJSON(t *testing.T) {
	const valid = `{"requireSecret":true,"environment":false,"defaults":{"secret":"vpn","dns":"tunnel","bypass":["172.17.0.0/24"]},
		"allow":{"mtu":true},"store":{"dir":"/srv/secrets"},"tunnel":{"refuseSharedKey":true}}`
	requireSafe(t, valid, func(text string) (string, error) {
		if err := oci.CheckPolicy([]byte(text)); err != nil {
			return "", err
		}
		c, err := config.Parse([]byte(text))
		if err != nil {
			return "", err
		}
		return protectionOf(c, "")
	}, anySlip(valid))
}

func TestGatewayJSON(t *testing.T) {
	valid := `{"endpoint":"gw.example.net:51820","subnets":["10.78.0.0/16"],"dns":["192.0.2.53"],"leaseTime":"1m","requireSource":true,
		"identityFile":"/etc/keybridge/gateway.identity","profiles":{
		"billing":{"source":["203.0.113.10"],"destinations":["198.51.100.0/24"],"from":["192.0.2.0/24"],"maxPeers":50,"otherTraffic":"block",
			"keyLifetime":"1h","logConnections":true,"tickets":{"prod":{"sha256":"` + strings.Repeat("9f", 32) + `","expires":"2030-01-01"}}},
		"reports":{"source":["203.0.113.11"],"from":["192.0.2.0/25"]}}}`
	requireSafe(t, valid, func(text string) (string, error) {
		c, err := gateway.Parse([]byte(text))
		if err != nil {
			return "", err
		}
		// A profile or a ticket with another name admits no more than before.
		lines := []string{fmt.Sprint(c.Fixed, c.DNS, c.LeaseTime)}
		for _, p := range c.Profiles {
			p.Name = ""
			for i := range p.Tickets {
				p.Tickets[i].Name = ""
			}
			lines = append(lines, fmt.Sprint(p))
		}
		slices.Sort(lines)
		return strings.Join(lines, "\n"), nil
	}, anySlip(valid))
}
