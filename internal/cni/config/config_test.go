package config_test

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

func entry(keys string) []byte {
	return []byte(strings.TrimSuffix(`{"cniVersion":"1.1.0","name":"n","type":"keybridge",`+keys, ",") + "}")
}

func TestDefaults(t *testing.T) {
	c, err := config.Parse(entry(`"ipam":{},"dns":{},"capabilities":{},"kubeconfig":"x","cni.dev/other":1,"runtimeConfig":{"mac":"","ips":null}`))
	require.NoError(t, err, "keys of the runtime's")
	assert.Equal(t, "/run/keybridge", c.StateDir)
	assert.Equal(t, 10*time.Second, c.Timeout)
	assert.Equal(t, "wg0", c.TunnelName)
	assert.Equal(t, spec.EngineAuto, c.Engine)
	assert.Equal(t, "WARN", c.LogLevel.String())
	assert.Nil(t, c.Delegate)
	assert.Nil(t, c.Annotations)
	assert.Nil(t, c.Valid)

	ref := store.Ref{Name: "vpn"}
	ref.Namespace = "team"
	location, err := c.Store.Locate(ref)
	require.NoError(t, err)
	assert.Equal(t, "/etc/keybridge/secrets/team/vpn.conf", location)
}

func TestRefusals(t *testing.T) {
	tests := []struct {
		keys string
		code fault.Code
		want string
	}{
		{`"x":s3cret`, 6, "not valid JSON in line 1"},
		{`"requireSecret":"s3cret"`, 6, "requireSecret: must be true or false"},
		{`"store":"s3cret"`, 6, "store: must be an object"},
		{`"prevResult":{"ips":[null]}`, 6, "prevResult"},
		{`"cni.dev/valid-attachments":{}`, 6, "list of attachments"},
		{`"requireSecrets":true`, 7, "did you mean requireSecret?"},
		{`"RequireSecret":true`, 7, "did you mean requireSecret?"},
		{`"require_secret":true`, 7, "did you mean requireSecret?"},
		{`"default":{"secret":"s3cret"}`, 7, "did you mean defaults?"},
		{`"stroe":{}`, 7, "did you mean store?"},
		{`"store":{"directory":"/s3cret"}`, 7, "store.directory: unknown key"},
		{`"store":{"type":"s3cret"}`, 7, "store.type: unknown value"},
		{`"store":{"path":"../{secret}"}`, 7, "store.path: must be a relative path"},
		{`"store":{"path":"{job}"}`, 7, "unknown placeholder"},
		{`"store":{"type":"nomad"}`, 7, "set orchestrator.type to nomad"},
		{`"store":{"type":"vault","address":"http://192.0.2.1:8200"}`, 7, "or set allowHTTP"},
		{`"store":{"type":"vault","address":"https://u:s3cret@vault"}`, 7, "without a user"},
		{`"store":{"type":"vault","auth":{"token":"s3cret"}}`, 7, "store.auth.token: credentials are never accepted inline"},
		{`"store":{"type":"vault","auth":{"method":"approle","secretID":"s3cret"}}`, 7, "name that in secretIDFile"},
		{`"store":{"type":"vault","namespace":"a\r\nX: s3cret"}`, 7, "store.namespace"},
		{`"orchestrator":{"type":"nomad","token":"s3cret"}`, 7, "name that in tokenFile"},
		{`"orchestrator":{}`, 7, "orchestrator.type: is required"},
		{`"tunnel":{"name":"wg%d"}`, 7, "tunnel.name"},
		{`"tunnel":{"engine":"none"}`, 7, "would run in clear"},
		{`"passSecrets":["a"]`, 7, "no delegate"},
		{`"timeout":"10"`, 7, "with a unit"},
		{`"stateDir":"state"`, 7, "absolute"},
		{`"logLevel":"trace"`, 7, "logLevel"},
		{`"delegate":{"type":"../sh"}`, 7, "delegate.type"},
		{`"delegate":{"type":"keybridge"}`, 7, "another plugin"},
		{`"defaults":{"secret":""}`, 7, "defaults.secret: the value is empty"},
		{`"defaults":{"secret":null}`, 7, "defaults.secret: is null"},
		{`"defaults":{"mtu":[1400]}`, 7, "defaults.mtu"},
		{`"allow":{"mtu":[1400]}`, 7, "allow.mtu: must be true or false"},
		{`"allow":{"bypass":["s3cret"]}`, 7, "allow.bypass: item 1"},
		{`"allow":{"secrets":true}`, 7, "did you mean secret?"},
		{`"args":{"cni":{"keybridge":{"secrte":"s3cret"}}}`, 7, "args.cni.keybridge.secrte: unknown key"},
		{`"args":{"cni":{"keybridge.secret":"s3cret"}}`, 7, "write settings as"},
		{`"args":{"keybridge":{"secret":"s3cret"}}`, 7, "belongs inside args.cni"},
		{`"runtimeConfig":{"ips":["s3cret"]}`, 7, "runtimeConfig.ips: item 1"},
		{`"x":"` + strings.Repeat("a", config.MaxSize) + `"`, 7, "the limit is"},
	}
	for _, tt := range tests {
		t.Run(tt.want, func(t *testing.T) {
			c, err := config.Parse(entry(tt.keys))
			require.ErrorContains(t, err, tt.want)
			assert.Equal(t, tt.code, fault.CodeOf(err))
			assert.NotContains(t, err.Error(), "s3cret")
			assert.NotEmpty(t, c.StateDir, "DEL still needs what could be read")
		})
	}
}

func TestSlipsNameTheRightPlace(t *testing.T) {
	for keys, want := range map[string]string{
		`"secret":"vpn"`:                                  `secret: has no effect here: give a setting for all workloads in defaults`,
		`"args":{"cni":{"secret":"vpn"}}`:                 `args.cni.secret: has no effect here: write settings as args.cni: {"keybridge"`,
		`"args":{"keybridge":{"secret":"vpn"}}`:           `args.keybridge: has no effect here: it belongs inside args.cni`,
		`"delegate":{"requireSecret":true}`:               `delegate.requireSecret: has no effect here: put requireSecret directly into`,
		`"delegate":{"ipam":{"defaults":{"secret":"a"}}}`: `delegate.ipam.defaults: has no effect here`,
		`"path":"{workload}"`:                             `path: has no effect here: put it inside store`,
		`"requireSecret":null`:                            `requireSecret: is null`,
		`"defaults":{"secret":"a"},"defaults":{}`:         `defaults: stands twice`,
	} {
		_, err := config.Parse([]byte("{" + keys + "}"))
		require.ErrorContains(t, err, want)
		assert.Equal(t, fault.BadConfig, fault.CodeOf(err), keys)
	}
	// These belong to the runtime and to other plugins, or loosen nothing.
	for _, keys := range []string{
		`"dns":{"nameservers":["192.0.2.53"]},"mtu":1400`, `"args":{"cni":{"order":1,"labels":{"secret":"x","store":"y"}}}`,
		`"runtimeConfig":{"dns":{},"ips":null,"portMappings":null}`, `"logFile":null,"prevResult":null,"delegate":{"ipam":null,"timeout":5}`,
	} {
		_, err := config.Parse([]byte("{" + keys + "}"))
		require.NoError(t, err, keys)
	}
}

func TestPinned(t *testing.T) {
	pinned := []byte(`{"store":{"dir":"/pinned"},"allow":{"secret":true},"stateDir":"/state","defaults":{"bypass":"10.96.0.0/12"}}`)
	c, err := config.ParseUnder(entry(`"stateDir":"/state","masquerade":false,"store":{ "dir": "/pinned" },
		"defaults":{"mtu":1300},"runtimeConfig":{"keybridge":{"bypass":"0.0.0.0/0"}}`), pinned)
	require.NoError(t, err, "equal values, and built-in ones")
	refused := fault.List(c.Allow.Check(append(c.Defaults, c.Overrides...), nil))
	require.Len(t, refused, 2)
	require.ErrorContains(t, refused[0], "defaults sets mtu")
	require.ErrorContains(t, refused[1], "runtimeConfig sets bypass")

	for _, keys := range []string{
		`"store":{"dir":"/etc"}`, `"orchestrator":{"type":"nomad"}`, `"allow":{"bypass":true}`, `"requireSecret":true`,
		`"passSecrets":["wireguard"]`, `"masquerade":true`, `"stateDir":"/etc"`, `"logFile":"/etc/passwd"`, `"LogFile":"/etc/passwd"`,
	} {
		c, err := config.ParseUnder(entry(keys), pinned)
		assert.Equal(t, fault.BadConfig, fault.CodeOf(err), keys)
		assert.Equal(t, []string{"/state", ""}, []string{c.StateDir, c.LogFile}, "a DEL goes on in spite of the error")
	}
	for _, broken := range []string{"", "{", `{"requireSecrets":true}`, `{"defaults":{"mtu":1}}`} {
		_, err = config.ParsePolicy([]byte(broken))
		require.ErrorContains(t, err, "pinned.json")
	}
}

func TestAllProblemsAtOnce(t *testing.T) {
	_, err := config.Parse(entry(`"masqerade":true,"timeout":"x","defaults":{"mtu":1,"dns":"x"}`))
	assert.Len(t, fault.List(err), 4)
}

func FuzzParse(f *testing.F) {
	f.Add(entry(`"delegate":{"ipam":{"type":"host-local"}},"defaults":{"mtu":1400,"bypass":["10.0.0.0/8"]},"allow":{"vlan":[1,"2-3"]}`))
	f.Add(entry(`"store":{"dir":"/s","path":"{workload}/{secret}"},"timeout":"1s","prevResult":{"ips":[{"address":"10.0.0.2/8"}]}`))
	f.Add([]byte(`{"cniVersion":"0.3.1","prevResult":{"interfaces":[null],"ips":[null]},"args":{"cni":{"keybridge":{"secret":"a"}}}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		c, err := config.Parse(data)
		if err != nil {
			require.Contains(t, []fault.Code{fault.Undecodable, fault.BadConfig}, fault.CodeOf(err))
			return
		}
		// What a record keeps must give the same look-up again, and layout must not matter.
		lookup, err := resolve.ParseLookup(c.Raw)
		require.NoError(t, err)
		require.Equal(t, []any{c.StoreType, c.OrchestratorType, c.Field, c.Timeout}, []any{lookup.StoreType, lookup.OrchestratorType, lookup.Field, lookup.Timeout})
		indented, err := json.MarshalIndent(json.RawMessage(data), "", "\t")
		require.NoError(t, err)
		again, err := config.Parse(indented)
		require.NoError(t, err)
		require.Equal(t, append(c.Defaults, c.Overrides...), append(again.Defaults, again.Overrides...))
	})
}
