package setup

import (
	"bytes"
	"encoding/json"
	"fmt"
	"regexp"

	"github.com/tailscale/hujson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// A daemonJSON is Docker's configuration file, and the changes that it is to get. All other keys keep their values and their order.
type daemonJSON struct {
	DefaultRuntime string                   `json:"default-runtime"`
	Runtimes       map[string]dockerRuntime `json:"runtimes"`

	// saved is the file as it is, and text the JSON in it.
	saved, text []byte
	patch       []operation
}

// An operation is one of a JSON Patch.
type operation struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value any    `json:"value,omitempty"`
}

// readDaemonJSON takes what Docker takes: also no file, an empty one, and one with a byte order mark.
// Its error quotes nothing, since the file may have a proxy's password.
func readDaemonJSON(path string) (f daemonJSON, err error) {
	f.saved, err = readIfThere(path)
	if err != nil {
		return f, err
	}
	f.text, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), f.saved)
	if len(bytes.TrimSpace(f.text)) == 0 {
		f.text = []byte("{}")
	}
	if err := strictjson.CheckSyntax(f.text); err != nil {
		return f, fmt.Errorf("%s %w, and run setup again. As it is, Docker would not start", path, err)
	}
	if json.Unmarshal(f.text, &f) != nil {
		return f, fmt.Errorf("%s is not an object, or its runtimes or default-runtime have the wrong form: "+
			"correct it, and run setup again", path)
	}
	return f, nil
}

func (f *daemonJSON) setRuntime(name, path string) {
	if f.Runtimes == nil {
		f.Runtimes = map[string]dockerRuntime{}
		f.patch = append(f.patch, operation{"add", "/runtimes", struct{}{}})
	}
	if f.Runtimes[name].Path != path {
		f.patch = append(f.patch, operation{"add", "/runtimes/" + name, dockerRuntime{Path: path}})
	}
}

func (f *daemonJSON) removeRuntime(name string) {
	if _, found := f.Runtimes[name]; found {
		f.patch = append(f.patch, operation{Op: "remove", Path: "/runtimes/" + name})
	}
}

func (f *daemonJSON) setDefault(name string) {
	if f.DefaultRuntime != name {
		f.patch = append(f.patch, operation{"add", "/default-runtime", name})
	}
}

// edited returns the file with its changes, indented as it was.
func (f *daemonJSON) edited() ([]byte, error) {
	if f.patch == nil {
		return f.saved, nil
	}
	indent := "  "
	if first := regexp.MustCompile(`\n([ \t]+)"`).FindSubmatch(f.text); first != nil {
		indent = string(first[1])
	}
	document, err := hujson.Parse(bytes.TrimSpace(f.text))
	if err != nil {
		return nil, err
	}
	patch, _ := json.Marshal(f.patch)
	if err := document.Patch(patch); err != nil {
		return nil, fmt.Errorf("cannot edit daemon.json: %w", err)
	}
	document.Standardize()
	var text bytes.Buffer
	err = json.Indent(&text, document.Pack(), "", indent)
	return append(text.Bytes(), '\n'), err
}
