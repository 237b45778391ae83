package delegate

import (
	"encoding/json"
	"fmt"
	"testing"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func resultOf(t *testing.T, text string) (result *current.Result) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &result))
	return result
}

const (
	ofLoopback = `{"interfaces": [{"name": "lo", "sandbox": "/ns"}], "ips": [{"interface": 0, "address": "127.0.0.1/8"}]}`
	ofBridge   = `{"interfaces": [{"name": "kb0", "mac": "a"}, {"name": "eth0", "mac": "b", "sandbox": "/ns"}],
		"ips": [{"interface": 0, "address": "10.59.0.1/16"}, {"interface": 1, "address": "10.59.0.2/16"}]}`
)

func TestMergedAddressesKeepTheirInterfaces(t *testing.T) {
	bridge := resultOf(t, ofBridge)
	merged := Merge(resultOf(t, ofLoopback), nil, bridge)
	assert.Equal(t, "eth0", merged.Interfaces[*merged.IPs[2].Interface].Name)
	assert.Equal(t, "[10.59.0.2/16]", fmt.Sprint(Addresses(merged)))
	assert.Equal(t, resultOf(t, ofBridge), bridge)
}

func TestLoopbackIsNotPassedOn(t *testing.T) {
	result := WithoutLoopback(resultOf(t, ofLoopback))
	assert.Empty(t, result.IPs)
	assert.Empty(t, result.Interfaces)
}

func TestCheckSeesTheChainsMAC(t *testing.T) {
	tuned := resultOf(t, `{"interfaces": [{"name": "eth0", "mac": "c", "sandbox": "/ns"}]}`)
	links := ForCheck(resultOf(t, ofBridge), tuned).Interfaces
	assert.Empty(t, links[0].Mac)
	assert.Equal(t, "c", links[1].Mac)
}
