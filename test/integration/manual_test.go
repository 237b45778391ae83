package integration

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	gatewayconfig "github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file holds the manual's tables against the code, both ways round.

// textOf joins the project's files that match a pattern.
func textOf(t *testing.T, pattern string) (text string) {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(lab.Root, pattern))
	require.NotEmpty(t, paths, pattern)
	for _, path := range paths {
		data, err := os.ReadFile(path)
		require.NoError(t, err)
		text += string(data)
	}
	return text
}

// captures returns the first group of each match, sorted and once each.
func captures(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	slices.Sort(found)
	return slices.Compact(found)
}

// firstColumn returns that of the page's table whose heading starts so.
func firstColumn(t *testing.T, page, heading string) string {
	t.Helper()
	_, rest, found := strings.Cut(textOf(t, "docs/"+page), "\n| "+heading)
	require.True(t, found, "%s has no table of %s", page, heading)
	table, _, _ := strings.Cut(rest, "\n\n")
	return strings.Join(captures(`(?m)^\| ([^|]*)\|`, table), "\n")
}

func namesIn(t *testing.T, page, heading string) []string {
	t.Helper()
	return captures("`([\\w.-]+)[^`]*`", firstColumn(t, page, heading))
}

// keysOf has a parser list the keys at the '?', as it does for one that is like none of them.
func keysOf[T any](t *testing.T, parse func([]byte) (T, error), text string) []string {
	t.Helper()
	_, err := parse([]byte(strings.Replace(text, "?", `"unheard-of-key": 1`, 1)))
	require.Error(t, err)
	lists := captures(`unheard-of-key.*use one of ([\w, ]+)`, err.Error())
	require.Len(t, lists, 1, err.Error())
	return captures(`(\w+)`, lists[0])
}

func TestManualHasEveryKey(t *testing.T) {
	keys := slices.DeleteFunc(keysOf(t, config.ParsePolicy, `{?}`), func(key string) bool { return key == "tunnel" })
	for _, key := range keysOf(t, config.ParsePolicy, `{"tunnel": {?}}`) {
		keys = append(keys, "tunnel."+key)
	}
	assert.ElementsMatch(t, append(keys, "delegate"), namesIn(t, "configuration.md", "key | default"))
	assert.Equal(t, keysOf(t, gatewayconfig.Parse, `{?}`), namesIn(t, "gateway.md", "key | default"))
	profileKeys := slices.DeleteFunc(keysOf(t, gatewayconfig.Parse, `{"profiles": {"a": {?}}}`), func(key string) bool { return key == "requireSource" })
	assert.Equal(t, profileKeys, namesIn(t, "gateway.md", "a profile's key"))
	for _, store := range []string{"file", "vault"} {
		for _, key := range keysOf(t, config.ParsePolicy, `{"store": {"type": "`+store+`", ?}}`) {
			assert.Regexp(t, "[`\".]"+key+"[`\"]", textOf(t, "docs/secrets.md")+textOf(t, "docs/configuration.md"), "of the %s store", store)
		}
	}

	var rows []string
	for _, setting := range settings.All() {
		rows = append(rows, "`"+string(setting.Name)+"` | `"+setting.Arg+"`")
	}
	assert.ElementsMatch(t, rows, captures("(?m)^\\| (`\\w+` \\| `[A-Z_]+`)", textOf(t, "docs/arguments.md")))
}

func TestManualHasEveryCodeFlagAndEvent(t *testing.T) {
	const incompatibleVersion = "1" // That is the CNI library's.
	codes := append(captures(`Code = (\d+)`, textOf(t, "internal/fault/fault.go")), incompatibleVersion)
	assert.ElementsMatch(t, codes, captures(`(\d+)`, firstColumn(t, "errors.md", "code")))
	symptoms := namesIn(t, "troubleshooting.md", "symptom")
	for flag := range reconcile.Flags {
		assert.Contains(t, symptoms, string(flag))
	}
	reasons := captures(`Reason: +"(Tunnel\w+)"`, textOf(t, "internal/kube/*/*.go"))
	ofTheGate := []string{"TunnelStarting", "TunnelAnswers"}
	assert.ElementsMatch(t, reasons, append(namesIn(t, "kubernetes.md", "reason"), ofTheGate...))
}

func TestManualHasEveryMetric(t *testing.T) {
	var ofAgent []string
	for _, name := range namesIn(t, "operations.md", "metric") {
		if strings.HasPrefix(name, "_") {
			name = "keybridge_tunnel" + name
		}
		ofAgent = append(ofAgent, name)
	}
	ofAgent = slices.DeleteFunc(ofAgent, func(name string) bool { return !strings.HasPrefix(name, "keybridge_") })
	source := strings.ReplaceAll(textOf(t, "internal/agent/metrics.go"), `describe("`, `describe("keybridge_`)
	assert.ElementsMatch(t, captures(`"(keybridge_\w+)"`, source), ofAgent)
	assert.Equal(t, captures(`"keybridge_gateway_(\w+)"`, textOf(t, "internal/gateway/metrics.go")), namesIn(t, "gateway.md", "metric"))
}

func helpOf(t *testing.T, program string, verb ...string) string {
	t.Helper()
	output, err := exec.Command(filepath.Join(lab.Bin, program), append(verb, "--help")...).Output()
	require.NoError(t, err)
	return string(output)
}

func TestManualHasEveryVerbAndFlag(t *testing.T) {
	verbsOf := func(program string) []string {
		_, list, _ := strings.Cut(helpOf(t, program), "Available Commands:")
		list, _, _ = strings.Cut(list, "\n\n")
		return slices.DeleteFunc(captures(`(?m)^  (\S+)`, list), func(verb string) bool { return verb == "help" || verb == "completion" })
	}
	assert.Equal(t, verbsOf("keybridgectl"), namesIn(t, "operations.md", "verb"))
	assert.Equal(t, verbsOf("keybridge-gateway"), namesIn(t, "gateway.md", "command"))

	flagsOf := func(verb string) []string {
		own, _, _ := strings.Cut(helpOf(t, "keybridgectl", verb), "Global Flags:")
		return slices.DeleteFunc(captures(`(?m)^  (?:-\w,|   ) (--[\w-]+)`, own), func(flag string) bool { return flag == "--help" })
	}
	assert.Equal(t, flagsOf("agent"), namesIn(t, "operations.md", "flag"))
	ofRun := namesIn(t, "programs.md", "flag")
	for _, setting := range settings.All()[1:] {
		ofRun = append(ofRun, "--"+string(setting.Name))
	}
	slices.Sort(ofRun)
	assert.Equal(t, flagsOf("run"), slices.Compact(ofRun))

	for _, program := range []string{"keybridgectl", "keybridge-gateway"} {
		for _, verb := range verbsOf(program) {
			help := helpOf(t, program, verb)
			for _, line := range captures(program+" "+verb+" ([^`|\n]*)", textOf(t, "docs/*.md")+textOf(t, "*.md")) {
				line, _, _ = strings.Cut(line, " -- ")
				for _, flag := range captures(`(?:^| )(--[a-z][\w-]*)`, line) {
					assert.Contains(t, help, flag+" ", "in %s %s %s", program, verb, line)
				}
			}
		}
	}
}

func TestManualLinksLeadSomewhere(t *testing.T) {
	pages, _ := filepath.Glob(lab.Root + "/docs/*.md")
	for _, page := range append(pages, lab.Root+"/README.md", lab.Root+"/CONTRIBUTING.md") {
		page = strings.TrimPrefix(page, lab.Root+"/")
		for _, link := range captures(`\]\(([^):]+)\)`, textOf(t, page)) {
			path, anchor, _ := strings.Cut(link, "#")
			target := page
			if path != "" {
				target = filepath.Join(filepath.Dir(page), path)
			}
			_, err := os.Stat(filepath.Join(lab.Root, target))
			require.NoError(t, err, page)
			if anchor != "" {
				assert.Contains(t, anchorsOf(textOf(t, target)), anchor, "%s in %s", link, page)
			}
		}
	}
}

func anchorsOf(page string) (anchors []string) {
	for _, heading := range captures(`(?m)^#+ (.*)`, page) {
		words := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading), "")
		anchors = append(anchors, strings.ReplaceAll(words, " ", "-"))
	}
	return anchors
}

func TestManualHasTheCureOfEveryAlert(t *testing.T) {
	rules := textOf(t, "deploy/prometheus/alerts.yaml")
	alerts := captures(`alert: (\w+)`, rules)
	assert.Equal(t, alerts, captures(`(?m)^### (Keybridge\w+)`, textOf(t, "docs/alerts.md")))
	assert.Equal(t, alerts, captures(`alertname: (\w+)`, textOf(t, "deploy/prometheus/alerts_test.yaml")))
	for _, alert := range alerts {
		assert.Contains(t, rules, "/docs/alerts.md#"+strings.ToLower(alert)+"\n")
	}
}
