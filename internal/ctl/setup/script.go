package setup

import (
	"bytes"
	_ "embed"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"al.essio.dev/pkg/shellescape"
)

// A runtime is an OCI runtime under the name that an engine has for it.
type runtime struct {
	Name string `json:"name"`
	// Command is the program, and the arguments that it always gets.
	Command []string `json:"command"`
}

func (r runtime) program() string { return filepath.Base(r.Command[0]) }

// A script is the runtime keybridge-auto. It lies beside the engine's configuration, where no removal of keybridge takes it along.
// It also holds all that a later run of setup has to know.
type script struct {
	// Former was the engine's default before.
	Former runtime `json:"former"`
	// Program is the path of keybridge-runc. Without one, or while that file is missing, the script is a stub
	// that refuses the containers which ask for a tunnel.
	Program string `json:"program,omitempty"`
	// Undone makes it that stub too. Program then only serves the containers that are still running.
	Undone bool `json:"undone,omitempty"`
	// HadKeybridge is set where the operator had registered the runtime keybridge by hand, so that it stays.
	HadKeybridge bool `json:"hadKeybridge,omitempty"`
}

//go:embed keybridge-auto.sh
var scriptTemplate string

// readScript returns nil where there is none that setup has written.
func readScript(path string) *script {
	text, _ := os.ReadFile(path)
	_, record, _ := bytes.Cut(text, []byte("\n# record: "))
	s := new(script)
	if json.NewDecoder(bytes.NewReader(record)).Decode(s) != nil || len(s.Former.Command) == 0 {
		return nil
	}
	return s
}

// render does without text/template, which keeps the linker from dropping any unused method. That would add 4 MB to the agent.
func (s script) render() ([]byte, error) {
	record, err := json.Marshal(s)
	former := shellescape.QuoteCommand(s.Former.Command)
	blanks := strings.NewReplacer("{{record}}", string(record), "{{former}}", former, "{{keybridge}}", s.handOver(former))
	return []byte(blanks.Replace(scriptTemplate)), err
}

// handOver returns the lines that pass a call on to keybridge-runc. former is quoted.
func (s script) handOver(former string) string {
	const lines = `
keybridge=%s
if [ -x "$keybridge" ]%s; then
	exec "$keybridge" keybridge-auto %s ';' "$@"
fi
`
	if s.Program == "" {
		return ""
	}
	onlyRunning := ""
	if s.Undone {
		onlyRunning = ` && { [ "$verb" = exec ] || [ "$verb" = delete ]; }`
	}
	return fmt.Sprintf(lines, shellescape.Quote(s.Program), onlyRunning, former)
}
