//go:build e2e

package e2e

import (
	"encoding/json"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// forEachConflist gives test a lab and a shipped conflist. Only the chain is under test, so each workload gets a tunnel from a file.
func forEachConflist(t *testing.T, test func(t *testing.T, l *lab.Lab, text string)) {
	files, err := filepath.Glob(filepath.Join(lab.Root, "conflist", "*.conflist"))
	require.NoError(t, err)
	require.NotEmpty(t, files)
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			l := lab.New(t)
			var list struct {
				CNIVersion  string   `json:"cniVersion"`
				CNIVersions []string `json:"cniVersions,omitempty"`
				Name        string   `json:"name"`
				Plugins     []JSON   `json:"plugins"`
			}
			require.NoError(t, json.Unmarshal([]byte(l.Shipped("conflist/"+filepath.Base(file))), &list))
			for _, plugin := range list.Plugins {
				if plugin["type"] == "keybridge" {
					delete(plugin, "orchestrator")
					plugin["store"], plugin["defaults"] = JSON{"dir": l.Path("secrets")}, JSON{"secret": "{workload}"}
				}
			}
			text, err := json.Marshal(list)
			require.NoError(t, err)
			test(t, l, string(text))
		})
	}
}

// A DEL must take nothing away that another workload's CHECK looks for.
func TestDelLeavesTheOthersOnEveryConflist(t *testing.T) {
	forEachConflist(t, func(t *testing.T, l *lab.Lab, text string) {
		network, client := l.Conflist(text), l.Secret("workload-2")
		l.Secret("workload-1")
		first, second := network.Attach(), network.Attach()
		require.NoError(t, network.Del(first))
		require.NoError(t, network.Check(second))
		assert.Equal(t, client.Addr4, second.SeenAs(lab.Inside4))
		require.NoError(t, network.Del(second))
		l.RequireClean(first, second)
	})
}

func useDebiansPlugins(l *lab.Lab, plugins ...string) {
	for _, plugin := range plugins {
		require.FileExists(l, "/usr/lib/cni/"+plugin, "run scripts/install-e2e.sh")
		l.Script(plugin, "exec /usr/lib/cni/"+plugin)
	}
}

// The package brings Debian's plugins, so each example has to work with them as it is.
func TestEveryConflistWorksWithDebiansPlugins(t *testing.T) {
	forEachConflist(t, func(t *testing.T, l *lab.Lab, text string) {
		useDebiansPlugins(l, "loopback", "bridge", "host-local", "firewall", "portmap")
		network, client := l.Conflist(text), l.Secret("workload-1")
		w := network.Attach()
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
		require.NoError(t, network.Del(w))
		l.RequireClean(w)
	})
}

// Debian 12 and 13 have the reference plugins 1.1.1, which speak CNI up to 1.0.0.
func TestDebiansPlugins(t *testing.T) {
	for _, old := range [][]string{{"bridge", "host-local"}, {"host-local"}} {
		l := lab.New(t)
		useDebiansPlugins(l, old...)
		client, text := l.Secret("vpn"), l.Shipped("conflist/delegating.conflist")
		network := l.Conflist(text)
		require.Equal(t, "1.1.0", network.CNIVersion)
		require.NoError(t, network.Status())
		w, stale := network.Attach(vpn), network.Attach()
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
		require.NoError(t, network.GC(w))
		require.NoError(t, network.Check(w))
		assert.Contains(t, l.Ctl(0, "doctor", l.WriteFile("delegating.conflist", text)), "bridge is called in CNI 1.0.0")
		require.NoError(t, network.Del(w))
		l.RequireClean(w, stale)

		// A runtime calls the plugins of a chain itself. The cure that doctor gives has to work.
		text = strings.Replace(l.Shipped("conflist/chained.conflist"), "{", `{"cniVersions": ["1.0.0", "1.1.0"],`, 1)
		assert.Contains(t, l.Ctl(1, "doctor", l.WriteFile("chained.conflist", text)), "take 1.1.0 out of cniVersions")
		l.Conflist(strings.Replace(text, `, "1.1.0"`, "", 1)).MustAdd(l.Workload("IgnoreUnknown=1", vpn))
	}
}
