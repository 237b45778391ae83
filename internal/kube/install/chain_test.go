package install

import (
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
)

func TestChainReadsThePluginSubFolder(t *testing.T) {
	i := newInstaller(t)
	require.NoError(t, os.Mkdir(filepath.Join(i.ConfDir, "a"), 0o700))
	for _, step := range []struct{ file, content, want string }{
		{"10-a.conflist", `{"cniVersion":"1.1.0","name":"a","plugins":[{"type":"ptp"}]}`, "ptp keybridge"},
		{"a/10-portmap.conf", `{"type":"portmap"}`, "ptp portmap keybridge"},
		{"a/05-keybridge.conf", `{"type":"keybridge"}`, "ptp keybridge portmap"},
	} {
		require.NoError(t, os.WriteFile(filepath.Join(i.ConfDir, step.file), []byte(step.content), 0o600))
		require.NoError(t, i.chain())
		files, err := filepath.Glob(filepath.Join(i.ConfDir, "*.conflist"))
		require.NoError(t, err)
		active, err := libcni.NetworkConfFromFile(files[0])
		require.NoError(t, err)
		var types []string
		for _, plugin := range active.Plugins {
			types = append(types, plugin.Network.Type)
		}
		assert.Equal(t, step.want, strings.Join(types, " "))
		_, err = conflist.Load(files[0], nil)
		require.NoError(t, err)
	}
}

func TestChainFollowsTheActiveConflist(t *testing.T) {
	i := newInstaller(t)
	const usual = usualCopy
	// Each step adds a file to those before it.
	for _, step := range []struct{ file, content, says, first, network string }{
		{"20-a.conf", `{"cniVersion":"0.3.1","name":"a","type":"ptp"}`, "", usual, "a"},
		{"10-b.conflist", `{"cniVersion":"1.0.0","name":"b","plu`, "not valid JSON", usual, "a"},
		{"10-b.conflist", `{"cniVersion":"0.2.0","name":"b","plugins":[{"type":"ptp"}]}`, "cniVersion", usual, "a"},
		{"10-b.conflist", `{"cniVersion":"1.0.0","name":"b","plugins":[{"type":"ptp"},{"type":"portmap"}]}`, "", usual, "b"},
		{"00-c.conflist", `{"cniVersion":"1.0.0","name":"c","plugins":[{"type":"ptp"}]}`, "", "00-c" + copySuffix, "c"},
		{"00-c.conflist", `{"cniVersion":"1.0.0","name":"d","plugins":[{"type":"ptp"},{"type":"keybridge"}]}`, "", "00-c.conflist", "d"},
	} {
		require.NoError(t, os.WriteFile(filepath.Join(i.ConfDir, step.file), []byte(step.content), 0o600))
		if err := i.chain(); step.says == "" {
			require.NoError(t, err)
		} else {
			require.ErrorContains(t, err, step.says)
		}
		files, err := filepath.Glob(filepath.Join(i.ConfDir, "*"))
		require.NoError(t, err)
		assert.Equal(t, step.first, filepath.Base(files[0]))
		assert.NotContains(t, files[1], copySuffix)
		active, err := conflist.Load(files[0], nil)
		require.NoError(t, err)
		assert.Equal(t, step.network, active.Name)
		assert.Len(t, active.Plugins, active.Index+1)
	}
}

func newInstaller(t *testing.T) *Installer {
	t.Helper()
	i := &Installer{Node: Node{ConfDir: t.TempDir(), BinDir: t.TempDir()}, Log: slog.New(slog.DiscardHandler)}
	for _, plugin := range []string{"ptp", "multus", "multus-shim"} {
		require.NoError(t, os.WriteFile(filepath.Join(i.BinDir, plugin), nil, 0o700))
	}
	return i
}

const mainConflist = `{"cniVersion":"1.0.0","name":"main","plugins":[{"type":"ptp"}]}`

func (i *Installer) put(t *testing.T, name, content string) {
	t.Helper()
	require.NoError(t, os.WriteFile(filepath.Join(i.ConfDir, name), []byte(content), 0o600))
}

// first returns the first file whose name does not start with except.
func (i *Installer) first(t *testing.T, except string) (name, content string) {
	t.Helper()
	entries, err := os.ReadDir(i.ConfDir)
	require.NoError(t, err)
	name = entries[slices.IndexFunc(entries, func(e os.DirEntry) bool { return !strings.HasPrefix(e.Name(), except) })].Name()
	data, err := os.ReadFile(filepath.Join(i.ConfDir, name))
	require.NoError(t, err)
	return name, string(data)
}

// Multus is imitated: at each start it delegates to the first file that is not named as its own.
func TestChainBesideMultus(t *testing.T) {
	for _, thick := range []bool{false, true} {
		for _, order := range []string{"mk", "km", "mkmkmk", "kmkmkm", "kmmkk"} {
			i := newInstaller(t)
			i.put(t, "10-main.conflist", mainConflist)
			for _, who := range order + "k" {
				name, content := i.first(t, "00-multus")
				switch {
				case who == 'k':
					require.NoError(t, i.chain())
				case thick:
					i.put(t, "00-multus.conf", `{"cniVersion":"1.0.0","name":"multus","type":"multus-shim","clusterNetwork":"`+name+`"}`)
				default:
					i.put(t, "00-multus.conf", `{"cniVersion":"1.0.0","name":"multus","type":"multus","delegates":[`+content+`]}`)
				}
			}
			_, active := i.first(t, "/")
			if named := regexp.MustCompile(`"clusterNetwork": ?"(.*?)"`).FindStringSubmatch(active); named != nil {
				delegate, err := os.ReadFile(filepath.Join(i.ConfDir, named[1]))
				require.NoError(t, err, order)
				active += string(delegate)
			}
			for _, plugin := range []string{"multus", "ptp", "keybridge"} {
				assert.Len(t, regexp.MustCompile(`"type": ?"`+plugin).FindAllString(active, -1), 1, "%s in %s, after %s", plugin, active, order)
			}
		}
	}
}

// A mesh is imitated: it moves its plugin to the end of the first conflist, in a layout of its own.
func TestChainBesideAMesh(t *testing.T) {
	for _, order := range []string{"mkmk", "kmk"} {
		i := newInstaller(t)
		i.put(t, "10-main.conflist", mainConflist)
		var written string
		for _, who := range order {
			if who == 'k' {
				require.NoError(t, i.chain())
				continue
			}
			name, content := i.first(t, "/")
			var list map[string]any
			require.NoError(t, json.Unmarshal([]byte(content), &list))
			others := slices.DeleteFunc(list["plugins"].([]any), func(p any) bool { return p.(map[string]any)["type"] == "mesh" })
			list["plugins"] = append(others, map[string]any{"type": "mesh"})
			data, err := json.Marshal(list)
			require.NoError(t, err)
			written = string(data)
			i.put(t, name, written)
		}
		_, active := i.first(t, "/")
		assert.Equal(t, written, active, order)
		assert.Regexp(t, "ptp.*keybridge.*mesh", active)
	}
}

func TestNoChainInAFolderThatIsNotTheRuntimes(t *testing.T) {
	i := newInstaller(t)
	i.put(t, "10-main.conflist", mainConflist)
	require.NoError(t, i.chain())
	i.BinDir = t.TempDir()
	require.ErrorContains(t, i.chain(), `"ptp" is not in`)
	name, _ := i.first(t, "/")
	assert.Equal(t, "10-main.conflist", name)
}
