package setup

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func written(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o755))
	return path
}

func TestDaemonJSONKeepsTheRest(t *testing.T) {
	const fresh = "{\n  \"runtimes\": {\n    \"keybridge-auto\": {\n      \"path\": \"/a\"\n    }\n  },\n  \"default-runtime\": \"keybridge-auto\"\n}\n"
	const done = `{"default-runtime":"keybridge-auto",   "runtimes":{"keybridge-auto":{"path":"/a"}}}`
	for name, tt := range map[string]struct{ before, want string }{
		"an empty file":           {" \n", fresh},
		"a byte order mark, CRLF": {"\ufeff{\r\n}\r\n", fresh},
		"a null":                  {`{"runtimes": null}`, fresh},
		"nothing to change":       {done, done},
		"order, numbers and tabs": {
			"{\n\t\"z\": 18446744073709551615,\n\t\"default-runtime\": \"b\",\n\t\"runtimes\": {\"b\": {\"path\": \"<&>\"}}\n}",
			"{\n\t\"z\": 18446744073709551615,\n\t\"default-runtime\": \"keybridge-auto\",\n\t\"runtimes\": {\n\t\t\"b\": {\n\t\t\t\"path\": \"<&>\"\n\t\t},\n" +
				"\t\t\"keybridge-auto\": {\n\t\t\t\"path\": \"/a\"\n\t\t}\n\t}\n}\n",
		},
	} {
		file, err := readDaemonJSON(written(t, "daemon.json", tt.before))
		require.NoError(t, err, name)
		file.setRuntime("keybridge-auto", "/a")
		file.setDefault("keybridge-auto")
		after, err := file.edited()
		require.NoError(t, err, name)
		assert.Equal(t, tt.want, string(after), name)
	}
	for text, says := range map[string]string{
		"{\n\"proxies\": \"s3cret\",\n}": "not valid JSON in line 2",
		`["s3cret"]`:                     "not an object",
		`{"runtimes": "s3cret"}`:         "wrong form",
	} {
		_, err := readDaemonJSON(written(t, "daemon.json", text))
		require.ErrorContains(t, err, says)
		assert.NotContains(t, err.Error(), "s3cret")
	}
}

func TestAFileKeepsItsLinkAndMode(t *testing.T) {
	target, link := written(t, "managed.json", "old"), filepath.Join(t.TempDir(), "daemon.json")
	require.NoError(t, os.Chmod(target, 0o600))
	require.NoError(t, os.Symlink(target, link))
	f := file{path: link, mode: 0o644, before: []byte("old"), after: []byte("new")}
	require.NoError(t, f.write(f.after))
	text, err := os.ReadFile(target)
	require.NoError(t, err)
	assert.Equal(t, "new", string(text))
	info, err := os.Stat(target)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())
}

func TestDockersFlagsAreNotPutIntoItsFileToo(t *testing.T) {
	for _, flags := range []string{"--default-runtime=crun", "--add-runtime crun=/bin/crun"} {
		_, err := (&docker{args: strings.Fields("dockerd " + flags)}).configure(wanted{})
		require.ErrorContains(t, err, "move it from Docker's unit")
	}
}

func TestStub(t *testing.T) {
	s := script{Former: runtime{"odd", []string{"printf", "<%s>", "it's $HOME\n"}}, Program: "/absent"}
	text, err := s.render()
	require.NoError(t, err)
	path := written(t, "keybridge-auto", string(text))
	assert.Equal(t, &s, readScript(path))

	for config, isRefused := range map[string]bool{
		`{"annotations":{"keybridge/secret":"vpn"}}`:                       true,
		`{"annotations": {"Keybridge/wait" : "5s"}}`:                       true,
		`{"process":{"env":["KEYBRIDGE_SECRET=vpn"]}}`:                     true,
		`{"process":{"args":["keybridge/secret","{\"keybridge/a\": 1}"]}}`: false,
		`{"annotations":{"image":"keybridge/keybridge"}}`:                  false,
	} {
		bundle := filepath.Dir(written(t, "config.json", config))
		output, err := exec.Command("sh", path, "--log", bundle+"/log", "create", "--bundle", bundle, "id").Output()
		if !isRefused {
			require.NoError(t, err, config)
			assert.Equal(t, "<it's $HOME\n><--log><"+bundle+"/log><create><--bundle><"+bundle+"><id>", string(output))
			continue
		}
		require.Error(t, err, config)
		assert.Empty(t, output)
		log, _ := os.ReadFile(bundle + "/log")
		var entry struct{ Level, Msg string }
		require.NoError(t, json.Unmarshal(log, &entry))
		assert.Contains(t, entry.Msg, "run keybridgectl setup")
	}
}

func TestTheCommandThatMakesAContainerAnew(t *testing.T) {
	for want, labels := range map[string]map[string]string{
		"docker rm -f web, and then":    nil,
		"systemctl restart web.service": {"PODMAN_SYSTEMD_UNIT": "web.service"},
		"docker compose -p shop -f '/my files/a.yaml' -f /b.yaml up -d --force-recreate app": {
			"com.docker.compose.project": "shop", "com.docker.compose.service": "app",
			"com.docker.compose.project.config_files": "/my files/a.yaml,/b.yaml",
		},
	} {
		c := container{Name: "web", engine: "docker"}
		c.Config.Labels = labels
		assert.Contains(t, c.remake(), want)
	}
}
