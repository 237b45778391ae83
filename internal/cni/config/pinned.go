package config

import (
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// PinnedFile holds the operator's policy on nodes where others write network configurations,
// as the author of a Multus NetworkAttachmentDefinition does.
const PinnedFile = "pinned.json"

// PinnedDirs are where it is looked for. The second is for nodes whose /etc is read-only.
var PinnedDirs = []string{"/etc/keybridge", "/var/lib/keybridge"}

// fallbackKeys may be in pinned.json too, for the networks that leave them out.
var fallbackKeys = []string{"timeout", "logLevel", "tunnel"}

// pinnedKeys maps each key that only pinned.json may set to the spellings of its built-in default.
var pinnedKeys = map[string][]string{
	"store":         {`{}`, `{"type":"file"}`, `{"type":"file","dir":"/etc/keybridge/secrets"}`},
	"orchestrator":  {`{"type":"none"}`},
	"allow":         nil,
	"allowAlso":     {`{}`},
	"gateways":      {`[]`},
	"nodeTicket":    nil,
	"requireSecret": {`false`},
	"passSecrets":   {`[]`},
	"masquerade":    {`false`},
	"stateDir":      {`"` + DefaultStateDir + `"`},
	"logFile":       {`""`},
}

// findPinned returns nil where the node has no such file.
func findPinned() (data []byte, err error) {
	for _, dir := range PinnedDirs {
		data, err = readPinned(filepath.Join(dir, PinnedFile))
		if data != nil || err != nil {
			break
		}
	}
	return data, err
}

func readPinned(path string) ([]byte, error) {
	f, err := os.Open(path)
	// The folder may be closed to a user who only validates or explains. The plugin runs as root.
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) && os.Geteuid() != 0 {
		return nil, nil
	}
	if err != nil {
		return nil, fault.New(fault.BadConfig, "cannot read the pinned policy: %w", err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil || info.Sys().(*syscall.Stat_t).Uid != 0 || info.Mode()&0o022 != 0 {
		return nil, fault.New(fault.BadConfig, "%s must belong to root, and nobody else may write it: chown and chmod it", path)
	}
	return io.ReadAll(io.LimitReader(f, MaxSize))
}

// pin replaces the pinned keys of o, and returns the pinned defaults.
func pin(o *strictjson.Object, data []byte) *strictjson.Object {
	pinned := o.Beside(data, "pinned.json")
	for _, key := range slices.Sorted(maps.Keys(pinnedKeys)) {
		value, accepted := pinned.Raw(key), pinnedKeys[key]
		if value != nil {
			accepted = []string{string(value)}
		}
		given := o.Raw(key)
		isGiven := func(text string) bool { return strictjson.Equal(given, []byte(text)) }
		if given != nil && !slices.ContainsFunc(accepted, isGiven) {
			o.Invalid(key, "on this node it comes only from keybridge's %s: remove it from the network's configuration", PinnedFile)
		}
		o.Replace(key, value)
	}
	for _, key := range fallbackKeys {
		value := pinned.Raw(key)
		if value != nil && o.Raw(key) == nil {
			o.Replace(key, value)
		}
	}
	defaults := pinned.Object("defaults")
	pinned.RefuseUnknown()
	return defaults
}

// ParsePolicy reads a pinned.json by itself, as it would apply to a network with a plain bridge.
func ParsePolicy(pinned []byte) (*Config, error) {
	return ParseUnder([]byte(`{"delegate":{}}`), append([]byte{}, pinned...))
}
