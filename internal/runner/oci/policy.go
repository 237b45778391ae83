package oci

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/libcni"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/rootless"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/internal/syspath"
)

const (
	// PolicyFile is optional. An ordinary user has one of that name in [rootless.ConfigDir].
	PolicyFile = "/etc/keybridge/runtime.json"
	// network is the name under which the plugin keeps the containers' records.
	network = "keybridge-runc"
	// ProgramName is that of the binary.
	ProgramName = "keybridge-runc"
)

// A policy is the operator's file.
type policy struct {
	// runtime is empty unless the operator has chosen one.
	runtime     string
	environment bool
	// allowNetAdmin has patterns of containers' names.
	allowNetAdmin []string
	// entry is the plugin's, before a container's part is put in.
	entry map[string]json.RawMessage
	// problems joins what is wrong with the file. The fields then have what could be read.
	problems error
}

// policyPath returns that of this user's file.
func policyPath() string {
	if !rootless.Applies() {
		return PolicyFile
	}
	dir, _ := rootless.ConfigDir() // The store's folder has the same error.
	return filepath.Join(dir, filepath.Base(PolicyFile))
}

func readPolicy() *policy {
	data, err := conflist.ReadFile(policyPath())
	if errors.Is(err, fs.ErrNotExist) {
		data, err = []byte("{}"), nil
	}
	p := parsePolicy(data)
	p.problems = fault.Each(fault.BadConfig, policyPath()+": ", cmp.Or(err, p.problems))
	if rootless.Applies() {
		p.problems = errors.Join(p.problems, p.useOwnFolders())
	}
	return p
}

// useOwnFolders gives an ordinary user other defaults for the state and the file store.
func (p *policy) useOwnFolders() error {
	stateDir, stateErr := rootless.StateDir()
	if p.entry["stateDir"] == nil && stateErr == nil {
		p.entry["stateDir"], _ = json.Marshal(stateDir)
	}
	store := strictjson.Parse(p.entry["store"], "")
	if store.String("type", "file") != "file" || store.Has("dir") || store.Has("file") {
		return stateErr
	}
	storeDir, storeErr := rootless.StoreDir()
	fields := store.Fields()
	fields["dir"], _ = json.Marshal(storeDir)
	p.entry["store"], _ = json.Marshal(fields)
	return errors.Join(stateErr, storeErr)
}

// CheckPolicy returns the problems of such a file.
func CheckPolicy(data []byte) error { return parsePolicy(data).problems }

func parsePolicy(data []byte) *policy {
	data, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	o := strictjson.Parse(data, "")
	p := &policy{
		runtime: o.String("runtime", ""), environment: o.Bool("environment"), allowNetAdmin: o.Strings("allowNetAdmin"),
		entry: map[string]json.RawMessage{"requireSecret": []byte("true")},
	}
	for i, pattern := range p.allowNetAdmin {
		if _, err := path.Match(pattern, ""); err != nil || pattern == "" {
			o.Invalid("allowNetAdmin", "entry %d must be a container's name, or a pattern such as mesh-*", i+1)
		}
	}
	for _, key := range []string{
		"store", "allow", "allowAlso", "defaults", "gateways", "nodeTicket", "requireSecret", "tunnel",
		"timeout", "stateDir", "logFile", "logLevel",
	} {
		if o.Has(key) {
			p.entry[key] = o.Raw(key)
		}
	}
	o.RefuseUnknown()
	_, err := p.config()
	p.problems = errors.Join(o.Err(), err)
	return p
}

// list returns the network, with more keys in the plugin's entry.
func (p *policy) list(more map[string]any) (*libcni.NetworkConfigList, error) {
	entry := map[string]any{
		"type": config.PluginType, "capabilities": map[string]bool{config.AnnotationsCapability: true, settings.ObjectKey: true},
	}
	for key, value := range p.entry {
		entry[key] = value
	}
	maps.Copy(entry, more)
	data, _ := json.Marshal(map[string]any{"cniVersion": "1.0.0", "name": network, "plugins": []any{entry}})
	return libcni.NetworkConfFromBytes(data)
}

// config is the entry as the plugin will read it.
func (p *policy) config() (*config.Config, error) {
	data, _ := json.Marshal(p.entry)
	return config.Parse(data)
}

// findRuntime returns the operator's, or else runc, or else crun. A container that crun has made stays with it.
func (p *policy) findRuntime(id string) ([]string, error) {
	names := []string{"runc", "crun"}
	if _, err := os.Stat(filepath.Join(runtimeDir(), "crun", filepath.Base(id), "status")); err == nil {
		names = []string{"crun"}
	}
	if p.runtime != "" {
		names = []string{p.runtime}
	}
	self, _ := os.Stat("/proc/self/exe")
	for _, name := range names {
		path := syspath.Find(name)
		found, err := os.Stat(path)
		if err == nil && !os.SameFile(found, self) {
			return []string{path}, nil
		}
	}
	return nil, fmt.Errorf("the runtime %q is not installed, or is keybridge-runc itself: install runc or crun, or correct runtime in %s",
		names[0], policyPath())
}

// PlainRuntime returns the real runtime of keybridge-runc, and whether runtime.json has that run a container without a secret in clear.
func PlainRuntime() (command []string, runsPlain bool, err error) {
	p := readPolicy()
	c, _ := p.config()
	command, err = p.findRuntime("")
	return command, p.problems == nil && !c.RequireSecret && !c.ForcesSecret(), err
}

// runtimeDir is the folder below which runc and crun keep this user's containers.
func runtimeDir() string {
	if !rootless.Applies() {
		return "/run"
	}
	own, _ := rootless.RuntimeDir() // The state folder has the same error.
	return own
}

// attachmentsOf returns the keys of a container's records.
func (p *policy) attachmentsOf(id string) ([]state.Key, error) {
	c, _ := p.config()
	keys, err := state.Dir(c.StateDir).List(network)
	return slices.DeleteFunc(keys, func(key state.Key) bool { return key.ContainerID != id }), err
}
