package install

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/ctl/validate"
)

func TestChainReadsThePluginSubFolder(t *testing.T) {
	i := &Installer{Node: Node{ConfDir: t.TempDir()}, Log: slog.New(slog.DiscardHandler)}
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
		assert.Empty(t, validate.Run(files[:1], nil))
	}
}

func TestChainFollowsTheActiveConflist(t *testing.T) {
	i := &Installer{Node: Node{ConfDir: t.TempDir()}, Log: slog.New(slog.DiscardHandler)}
	const usual = "00" + copySuffix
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
