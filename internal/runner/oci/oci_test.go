package oci

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCommandLine(t *testing.T) {
	for line, want := range map[string]string{
		"--root /run/r --log-format json create --bundle /b web": "create /b web",
		"--root=/run/r --systemd-cgroup create -b=/b web":        "create /b web",
		"--root create start web":                                "start  web",
		"--version":                                              "  ",
	} {
		c := parseCommandLine(strings.Fields(line))
		assert.Equal(t, want, c.verb+" "+Option(c.rest, "bundle", "b")+" "+c.id(), line)
	}
}

func TestEditsKeepAllElse(t *testing.T) {
	const config = `{"big": 18446744073709551615, "process": {"capabilities": {"bounding": [ "CAP_KILL" , "CAP_NET_RAW" ], "ambient": ["net_raw"]}},
		"hooks": {"createRuntime": [{"args": ["x", "keybridge-hook"]}, {"args": ["other"]}]}}`
	file := filepath.Join(t.TempDir(), "config.json")
	require.NoError(t, os.WriteFile(file, []byte(config), 0o600))
	require.NoError(t, dropNetRaw(file, "/process/capabilities"))
	require.NoError(t, removeItems(file, "/hooks/createRuntime", isOwnHook))
	require.NoError(t, removeItems(file, "/absent", isOwnHook))
	edited, err := os.ReadFile(file)
	require.NoError(t, err)
	assert.Contains(t, string(edited), "18446744073709551615")
	assert.JSONEq(t, `{"big":18446744073709551615,"hooks":{"createRuntime":[{"args":["other"]}]},`+
		`"process":{"capabilities":{"ambient":[],"bounding":["CAP_KILL"]}}}`, string(edited))
}

func containerOf(t *testing.T, file, config string) (*container, error) {
	t.Helper()
	b := &bundle{dir: t.TempDir()}
	require.NoError(t, json.Unmarshal([]byte(config), &b.spec))
	w := &wrapper{policy: func() *policy { return parsePolicy([]byte(file)) }}
	return w.container(b)
}

func TestWhoseSettingsCount(t *testing.T) {
	const annotated = `"annotations": {"keybridge/secret": "vpn", "keybridge/bypass": "10.0.0.0/8"}`
	const variable = `"process": {"env": ["KEYBRIDGE_SECRET=other"]}`
	for name, tt := range map[string]struct{ policy, config, want string }{
		"the user's annotations":          {`{}`, annotated, "vpn [10.0.0.0/8]"},
		"a variable beside them":          {`{}`, annotated + "," + variable, "vpn [10.0.0.0/8]"},
		"a variable alone":                {`{}`, variable, `count only with "environment": true`},
		"a variable that is allowed":      {`{"environment": true}`, variable, "other []"},
		"an image's way around":           {`{"environment": true}`, annotated + `, "process": {"env": ["KEYBRIDGE_BYPASS=0.0.0.0/0"]}`, "does not allow"},
		"the operator's allow":            {`{"allow": {"secret": true}}`, annotated, "does not allow"},
		"a secret that the node forces":   {`{"defaults": {"secret": "forced"}}`, annotated, "does not allow"},
		"a mistyped annotation":           {`{}`, `"annotations": {"keybridge/secrets": "vpn"}`, "did you mean"},
		"a policy with a key that is not": {`{"environments": true}`, annotated, "did you mean environment"},
	} {
		c, err := containerOf(t, tt.policy, "{"+tt.config+"}")
		outcome := fmt.Sprint(err)
		if err == nil {
			outcome = fmt.Sprint(c.values.Secret, " ", c.values.Bypass)
		}
		assert.Contains(t, outcome, tt.want, name)
	}
}

func TestPodmansZoneJoinsTheUsers(t *testing.T) {
	u := underlay{subnets: []netip.Prefix{netip.MustParsePrefix("10.89.0.0/24")}}
	for name, tt := range map[string]struct {
		resolvConf, zones string
		want              []string
	}{
		"both":                    {"nameserver 10.89.0.1\nsearch dns.podman", "consul@10.0.0.1", []string{"dns.podman@10.89.0.1", "consul.@10.0.0.1:53"}},
		"the user's for podman's": {"nameserver 10.89.0.1\nsearch dns.podman", "dns.podman@10.89.0.9", nil},
		"a resolver elsewhere":    {"nameserver 192.168.1.1\nsearch dns.podman", "consul@10.0.0.1", nil},
		"another engine's":        {"nameserver 10.89.0.1", "consul@10.0.0.1", nil},
	} {
		path := filepath.Join(t.TempDir(), "resolv.conf")
		require.NoError(t, os.WriteFile(path, []byte(tt.resolvConf), 0o600))
		c, err := containerOf(t, `{}`, fmt.Sprintf(`{"annotations": {"keybridge/secret": "vpn", "keybridge/zones": %q},
			"mounts": [{"destination": "/etc/resolv.conf", "source": %q}]}`, tt.zones, path))
		require.NoError(t, err)
		assert.Equal(t, tt.want, c.zonesBeside(u), name)
	}
}

func TestNetAdmin(t *testing.T) {
	const admin = `"process": {"capabilities": {"bounding": ["CAP_NET_ADMIN"]}}, "annotations": {"nerdctl/name": "mesh-init"}`
	for name, tt := range map[string]struct{ policy, config, want string }{
		"by default":           {`{}`, admin, `the container "mesh-init" is privileged or has NET_ADMIN`},
		"a name that matches":  {`{"allowNetAdmin": ["web", "mesh-*"]}`, admin, "<nil>"},
		"a part of the name":   {`{"allowNetAdmin": ["mesh"]}`, admin, "allowNetAdmin"},
		"privileged, less one": {`{}`, `"annotations": {"io.podman.annotations.privileged": "TRUE"}`, "is privileged"},
		"another capability":   {`{}`, `"process": {"capabilities": {"bounding": ["CAP_NET_BIND_SERVICE"]}}`, "<nil>"},
	} {
		c, err := containerOf(t, tt.policy, "{"+tt.config+"}")
		require.NoError(t, err)
		assert.Contains(t, fmt.Sprint(parsePolicy([]byte(tt.policy)).checkNetAdmin(c.bundle)), tt.want, name)
	}
	for _, value := range []string{`true`, `"web"`, `["web["]`, `[""]`} {
		require.ErrorContains(t, CheckPolicy([]byte(`{"allowNetAdmin": `+value+`}`)), "allowNetAdmin")
	}
}

func TestFormerRuntimeWithANetworkStackOfItsOwn(t *testing.T) {
	for version, isRefused := range map[string]bool{
		"runsc version release-20240101.0": true, "crun version 1.21": false, "NVIDIA Container Runtime version 1.17\n\nrunc version 1.1.12": false,
	} {
		err := (&wrapper{runtime: []string{"sh", "-c", `echo "$0"`, version}}).checkFormer()
		assert.Equal(t, isRefused, err != nil, version)
	}
}
