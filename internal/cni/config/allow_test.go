package config_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
)

func TestAllowAlsoOnlyAdds(t *testing.T) {
	const nomad = `"orchestrator": {"type": "nomad"}`
	tests := []struct{ name, keys, pinned, args, refusal string }{
		{"share needs no leave without an orchestrator", `"masquerade": true`, "", "KEYBRIDGE_SHARE=True", ""},
		{"and needs it under one", nomad, "", "KEYBRIDGE_SHARE=true", `add "allowAlso": {"share": true}`},
		{"the default stays", nomad + `, "allowAlso": {"share": true}`, "", "KEYBRIDGE_SHARE=true;KEYBRIDGE_MTU=1300", ""},
		{"false takes nothing away", `"allowAlso": {"mtu": false}`, "", "KEYBRIDGE_MTU=1300", ""},
		{"nor does a bound", `"allowAlso": {"secret": ["other"]}`, "", "KEYBRIDGE_MTU=1300", ""},
		{"two bounds add up", `"allow": {"secret": true, "bypass": ["10.0.0.0/8"]}, "allowAlso": {"bypass": ["172.16.0.0/12"]}`, "",
			"KEYBRIDGE_BYPASS=10.1.0.0/16,172.16.0.0/24", ""},
		{"and still hold", `"allowAlso": {"bypass": ["10.0.0.0/8"]}`, "", "KEYBRIDGE_BYPASS=172.16.0.0/24", "outside allow.bypass"},
		{"it is pinned", `"allowAlso": {"share": true}`, "{" + nomad + "}", "KEYBRIDGE_SHARE=true", "comes only from keybridge's pinned.json"},
		{"the operator's own default is a switch", nomad + `, "defaults": {"share": true}`, "", "KEYBRIDGE_MTU=1300", ""},
		{"yes is no value", `"masquerade": true`, "", "KEYBRIDGE_SHARE=yes", "must be true or false"},
	}
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			var pinned []byte
			if test.pinned != "" {
				pinned = []byte(test.pinned)
			}
			c, configErr := config.ParseUnder([]byte(`{"delegate": {}, `+test.keys+`}`), pinned)
			args, argsErr := resolve.ParseArgs("KEYBRIDGE_SECRET=vpn-{node};" + test.args)
			_, mergeErr := resolve.MergeSettings(&c.Policy, args, nil)
			said := fault.Message(configErr) + fault.Message(argsErr) + fault.Message(mergeErr)
			if test.refusal == "" {
				assert.Empty(t, said)
			} else {
				assert.Contains(t, said, test.refusal)
			}
		})
	}
}

func TestJobCannotShareThroughThePinnedTunnelKey(t *testing.T) {
	c, err := config.ParseUnder([]byte(`{"delegate": {}, "tunnel": {"shareWhen": "oneFile"}}`), []byte(`{"orchestrator": {"type": "nomad"}}`))
	require.NoError(t, err)
	assert.Empty(t, c.ShareWhen)
}
