package integration

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

var recordedMAC = regexp.MustCompile(`[0-9a-f:]{17}(",\s+"name": "eth0")`)

// replay runs a call that a runtime once made to a bridge, with keybridge put around that bridge.
func replay(l *lab.Lab, w *lab.Workload, path string) (verb string, err error) {
	data, err := os.ReadFile(path)
	require.NoError(l, err)
	var call struct{ Env map[string]string }
	require.NoError(l, json.Unmarshal(data, &call))
	if netns := call.Env["CNI_NETNS"]; netns != "" {
		data = []byte(strings.ReplaceAll(string(data), netns, w.Path))
	}
	if link := w.Link("eth0"); link != nil {
		data = recordedMAC.ReplaceAll(data, []byte(link.Attrs().HardwareAddr.String()+"$1"))
	}
	var config struct{ Stdin JSON }
	require.NoError(l, errors.Join(json.Unmarshal(data, &call), json.Unmarshal(data, &config)))

	ipam := JSON{"type": "host-local", "dataDir": l.Path("leases"), "subnet": "10.88.0.0/24"}
	cmd := exec.Command(filepath.Join(lab.Bin, "keybridge"))
	cmd.Stdin = strings.NewReader(lab.Encode(config.Stdin, l.Plugin(JSON{
		"delegate": l.Bridge(JSON{"ipam": ipam}), "orchestrator": JSON{"type": "none"}, "defaults": JSON{"secret": "vpn"},
	})))
	call.Env["CNI_PATH"] = l.CNIPath()
	for name, value := range call.Env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	_, err = l.Call(cmd)
	return call.Env["CNI_COMMAND"], err
}

func TestRecordedCalls(t *testing.T) {
	paths, err := filepath.Glob("testdata/calls/*.json")
	require.NoError(t, err)
	sequences := map[string][]string{}
	for _, path := range paths {
		name, _, _ := strings.Cut(filepath.Base(path), "-0")
		sequences[name] = append(sequences[name], path)
	}
	require.Len(t, sequences, 9)
	for name, paths := range sequences {
		t.Run(name, func(t *testing.T) {
			l := newLab(t)
			client, w := l.Secret("vpn"), l.Workload()
			for _, path := range paths {
				verb, err := replay(l, w, path)
				if name == "nomad-meta" {
					lab.RequireCode(t, err, 4, "NOMAD_NAMESPACE", "another value")
					l.RequireClean(w)
					continue
				}
				require.NoError(t, err, path)
				if verb == "DEL" {
					l.RequireClean(w)
				} else {
					assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4), path)
				}
			}
		})
	}
}

func TestCRIOSequence(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	network := l.Network(JSON{"orchestrator": JSON{"type": "none"}, "capabilities": JSON{"io.kubernetes.cri.pod-annotations": true}})
	w := l.Workload("IgnoreUnknown=1", "K8S_POD_NAMESPACE=demo", "K8S_POD_NAME=web", "K8S_POD_INFRA_CONTAINER_ID=1", "K8S_POD_UID=u")
	w.CapabilityArgs = JSON{"io.kubernetes.cri.pod-annotations": JSON{"keybridge/secret": "vpn"}}
	result := network.MustAdd(w)
	// CRI-O checks after every ADD, and takes every address of the result for the pod's.
	require.NoError(t, network.Check(w))
	require.Len(t, result.IPs, 2)
	for _, ip := range result.IPs {
		assert.Equal(t, "eth0", result.Interfaces[*ip.Interface].Name)
	}
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func TestMultusSequence(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	pod := []string{"K8S_POD_NAMESPACE=demo", "K8S_POD_NAME=web", "K8S_POD_INFRA_CONTAINER_ID=1", "K8S_POD_UID=u"}
	w := l.Workload(append(append(append(pod, "IgnoreUnknown=true"), pod...), "IgnoreUnknown=1")...)
	primary := l.Network()
	primary.MustAdd(w)

	second := secondInterface(w)
	network := secondNetwork(l, JSON{"orchestrator": JSON{"type": "none"}, "args": JSON{"cni": JSON{"keybridge": JSON{"secret": "vpn"}}}})
	network.MustAdd(second)
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	require.NoError(t, primary.Check(w))
	require.NoError(t, network.Check(second))

	require.NoError(t, network.Del(second))
	assert.Equal(t, lab.Node4, w.SeenAs(lab.Inside4))
	require.NoError(t, primary.Del(w))
	l.RequireClean(w)
}

func secondInterface(w *lab.Workload) *lab.Workload {
	second := *w
	second.IfName = "net1"
	return &second
}

// secondNetwork has a bridge and a state folder of its own, and no default route.
func secondNetwork(l *lab.Lab, overrides ...JSON) *lab.Network {
	bridge := JSON{"bridge": "kb1", "isGateway": true, "ipam": JSON{"type": "host-local", "dataDir": l.Path("leases"), "subnet": "10.89.0.0/24"}}
	plugin := l.Plugin(append([]JSON{{"delegate": bridge, "stateDir": l.Path("second-state")}}, overrides...)...)
	return l.Conflist(lab.Encode(JSON{"cniVersion": "1.1.0", "name": "second", "plugins": []JSON{plugin}}))
}
