package install

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/state"
)

// A modelNode has a node's two folders, and imitates the installers that write them from their source.
//
//   - The main CNI writes its whole file at each start.
//   - Multus takes the first file that is not named as its own for its delegate, at each start: the thin plugin by
//     content, and the thick one by path. The thick one's file is gone while it is stopped.
//   - The mesh moves its plugin to the end of the first file whenever it is not there, as Istio does. At its removal it
//     takes it out of the file that it has last written.
type modelNode struct {
	t *testing.T
	Node
	thick bool

	// running has the names of the parts that are installed.
	running  map[string]bool
	meshFile string
	// withKeybridge is false for the twin, which goes through the same steps without it.
	withKeybridge bool
}

type jsonObject = map[string]any

func newModelNode(t *testing.T, dir string, thick, withKeybridge bool) *modelNode {
	t.Helper()
	n := &modelNode{t: t, thick: thick, withKeybridge: withKeybridge, running: map[string]bool{}}
	n.Node = Node{BinDir: dir + "/bin", ConfDir: dir + "/net.d", ConfigDir: dir + "/etc", State: state.Dir(dir + "/state")}
	require.NoError(t, os.RemoveAll(dir))
	require.NoError(t, os.MkdirAll(n.BinDir, 0o700))
	require.NoError(t, os.MkdirAll(n.ConfDir, 0o700))
	return n
}

func (n *modelNode) files(except string) (names []string) {
	entries, err := os.ReadDir(n.ConfDir)
	require.NoError(n.t, err)
	for _, entry := range entries {
		if !strings.HasPrefix(entry.Name(), except) {
			names = append(names, entry.Name())
		}
	}
	return names
}

// read returns nil for a file that is not there, and a single plugin's as a list.
func (n *modelNode) read(name string) (network jsonObject) {
	data, err := os.ReadFile(filepath.Join(n.ConfDir, name))
	if err != nil {
		return nil
	}
	require.NoError(n.t, json.Unmarshal(data, &network))
	if network["plugins"] == nil {
		return jsonObject{"cniVersion": network["cniVersion"], "name": network["name"], "plugins": []any{network}}
	}
	return network
}

func (n *modelNode) write(name string, network jsonObject) {
	data, err := json.Marshal(network)
	require.NoError(n.t, err)
	require.NoError(n.t, os.WriteFile(filepath.Join(n.ConfDir, name), data, 0o600))
}

func (n *modelNode) remove(dir string, names ...string) {
	for _, name := range names {
		require.NoError(n.t, os.RemoveAll(filepath.Join(dir, name)))
	}
}

func (n *modelNode) addPrograms(names ...string) {
	for _, name := range names {
		require.NoError(n.t, os.WriteFile(filepath.Join(n.BinDir, name), nil, 0o700))
	}
}

// do takes a step such as "+mesh", which installs or restarts it, or "-mesh".
func (n *modelNode) do(step string) {
	part := step[1:]
	wasRunning := n.running[part]
	n.running[part] = step[0] == '+'
	switch step {
	case "+main":
		n.addPrograms("ptp", "portmap")
		plugins := []jsonObject{{"type": "ptp"}, {"type": "portmap"}}
		n.write("10-main.conflist", jsonObject{"cniVersion": "1.0.0", "name": "main", "plugins": plugins})
	case "-main":
		n.remove(n.ConfDir, "10-main.conflist")
		n.remove(n.BinDir, "ptp", "portmap")
	case "+multus":
		n.startMultus()
	case "-multus":
		n.remove(n.ConfDir, "00-multus.conf", "00-multus.conflist")
		n.remove(n.BinDir, "multus")
	case "+mesh":
		n.addPrograms("mesh")
	case "-mesh":
		if network := n.read(n.meshFile); wasRunning && network != nil {
			n.write(n.meshFile, withoutMesh(network))
		}
		n.remove(n.BinDir, "mesh")
	case "+keybridge":
		n.addPrograms("keybridge")
	case "-keybridge":
		if n.withKeybridge {
			require.NoError(n.t, n.removeFiles(false))
		}
	}
}

func (n *modelNode) startMultus() {
	n.addPrograms("multus")
	if n.thick {
		n.remove(n.ConfDir, "00-multus.conf", "00-multus.conflist")
	}
	candidates := n.files("00-multus")
	if len(candidates) == 0 {
		return // It gives up, and the kubelet starts it again.
	}
	network := jsonObject{"cniVersion": "1.0.0", "name": "multus"}
	if n.thick {
		network["type"] = "multus"
		network["clusterNetwork"] = "/host/etc/cni/net.d/" + candidates[0]
		n.write("00-multus.conf", network)
		return
	}
	network["plugins"] = []jsonObject{{"type": "multus", "delegates": []jsonObject{n.read(candidates[0])}}}
	n.write("00-multus.conflist", network)
}

func withoutMesh(network jsonObject) jsonObject {
	network["plugins"] = slices.DeleteFunc(network["plugins"].([]any), func(p any) bool { return p.(jsonObject)["type"] == "mesh" })
	return network
}

func (n *modelNode) tendMesh() {
	files := n.files("/")
	if !n.running["mesh"] || len(files) == 0 {
		return
	}
	network := withoutMesh(n.read(files[0]))
	network["plugins"] = append(network["plugins"].([]any), jsonObject{"type": "mesh"})
	n.remove(n.ConfDir, files[0])
	n.meshFile = strings.TrimSuffix(files[0], filepath.Ext(files[0])) + ".conflist"
	n.write(n.meshFile, network)
}

// tendKeybridge runs a round of a new installer, so that nothing can rest on its memory.
func (n *modelNode) tendKeybridge() {
	if n.withKeybridge && n.running["keybridge"] {
		i := &Installer{Node: n.Node, Log: slog.New(slog.DiscardHandler)}
		_ = i.chain() // It fails while it waits for a neighbour.
	}
}

// settle lets both react until neither has more to do.
func (n *modelNode) settle(meshFirst bool) {
	if meshFirst {
		n.tendMesh()
	}
	for range 5 {
		before := n.content()
		n.tendKeybridge()
		between := n.content()
		n.tendMesh()
		if before == between && between == n.content() {
			return
		}
	}
	require.Fail(n.t, "the installers undo each other's work")
}

func (n *modelNode) content() (text string) {
	for _, name := range n.files("/") {
		text += fmt.Sprintln(name, n.read(name))
	}
	return text
}

// active lists the plugins that a new pod meets, in their order.
func (n *modelNode) active() []string {
	files := n.files("/")
	if len(files) == 0 {
		return nil
	}
	return n.flatten(n.read(files[0]))
}

func (n *modelNode) flatten(network jsonObject) (types []string) {
	if network == nil {
		return []string{"a file that is gone"}
	}
	for _, entry := range network["plugins"].([]any) {
		plugin := entry.(jsonObject)
		types = append(types, plugin["type"].(string))
		if path, ok := plugin["clusterNetwork"].(string); ok {
			types = append(types, n.flatten(n.read(filepath.Base(path)))...)
		}
		if delegates, ok := plugin["delegates"].([]any); ok {
			types = append(types, n.flatten(delegates[0].(jsonObject))...)
		}
	}
	return types
}

func (n *modelNode) missing() []string { return slices.DeleteFunc(n.active(), n.hasPlugin) }

// play takes steps on a node and on its twin. The neighbours can break a node among themselves, as when Multus outlives
// the main CNI. So the chain must be sound wherever the twin's is, and play returns how often that was.
func play(t *testing.T, dir string, thick bool, steps []string, meshFirst func() bool) (sound int) {
	t.Helper()
	node := newModelNode(t, dir+"/node", thick, true)
	twin := newModelNode(t, dir+"/twin", thick, false)
	for i, step := range steps {
		node.do(step)
		node.settle(meshFirst())
		twin.do(step)
		twin.settle(true)

		active := node.active()
		story := fmt.Sprintf("thick: %t, %v gives %v, and on the twin %v:\n%s", thick, steps[:i+1], active, twin.active(), node.content())
		others := slices.DeleteFunc(slices.Clone(active), func(name string) bool { return name == "keybridge" })
		own := len(active) - len(others)
		require.LessOrEqual(t, own, 1, story)
		require.NotContains(t, node.missing(), "keybridge", story)
		if len(twin.missing()) > 0 {
			continue
		}
		sound++
		require.Empty(t, node.missing(), story)
		require.ElementsMatch(t, distinct(twin.active()), distinct(others), story)
		require.Equal(t, node.running["keybridge"] && len(others) > 0, own == 1, story)
	}
	return sound
}

func distinct(names []string) []string { return slices.Compact(slices.Sorted(slices.Values(names))) }

func TestNeighboursLeave(t *testing.T) {
	for name, steps := range map[string]string{
		"a mesh that was there first":              "+main +mesh +keybridge -mesh -keybridge",
		"a mesh that has moved on to Multus":       "+main +keybridge +multus +mesh -mesh -multus",
		"keybridge, to which Multus delegates":     "+main +keybridge +multus -keybridge +keybridge -keybridge",
		"keybridge, which has wrapped Multus":      "+main +multus +keybridge -keybridge",
		"the main CNI, which takes its plugin too": "+main +keybridge -main +main",
	} {
		t.Run(name, func(t *testing.T) {
			for _, thick := range []bool{false, true} {
				sound := play(t, t.TempDir(), thick, strings.Fields(steps), func() bool { return true })
				require.Len(t, strings.Fields(steps), sound)
			}
		})
	}
}

func TestNeighboursComeAndGo(t *testing.T) {
	const seeds, length = 40, 20
	// A start comes more often than a removal.
	choices := strings.Fields("+main +main +main -main +multus +multus -multus +mesh +mesh -mesh +keybridge +keybridge -keybridge")
	dir := t.TempDir()
	sound := 0
	for seed := range uint64(seeds) {
		random := rand.New(rand.NewPCG(seed, 0))
		steps := make([]string, length)
		for i := range steps {
			steps[i] = choices[random.IntN(len(choices))]
		}
		sound += play(t, dir, seed%2 == 0, steps, func() bool { return random.IntN(2) == 0 })
	}
	t.Logf("the twin was sound after %d of %d steps", sound, seeds*length)
	require.Greater(t, sound, seeds*length*3/4)
}
