// Package config reads keybridge's entry of a conflist, with what the runtime added to it.
package config

import (
	"encoding/json"
	"errors"
	"log/slog"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"
	"github.com/containernetworking/cni/pkg/utils"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/keybridge-cni/keybridge/internal/cni/delegate"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

const (
	// PluginType is keybridge's "type" in a conflist.
	PluginType = "keybridge"
	// DefaultStateDir is emptied by a reboot, as namespaces are.
	DefaultStateDir = string(state.RootDir)
	// MaxSize leaves room for a pod's 256 KiB of annotations, however they are escaped.
	MaxSize = 2 << 20
	// AnnotationsCapability is the capability under which a runtime sends a pod's annotations.
	AnnotationsCapability = "io.kubernetes.cri.pod-annotations"
)

// Versions are the versions of the CNI specification that keybridge speaks.
var Versions = version.PluginSupports("0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0")

var gcListKeys = []string{"cni.dev/valid-attachments", "cni.dev/attachments"}

// Config is one call's configuration.
type Config struct {
	CNIVersion string
	Name       string
	// Delegate is nil when keybridge is chained.
	Delegate   *delegate.Template
	Masquerade bool

	resolve.Policy

	StateDir string
	LogFile  string
	LogLevel slog.Level

	// PrevResult is nil when no plugin came before.
	PrevResult *current.Result
	// Valid lists what GC must keep. It is nil when the runtime sent no list.
	Valid []types.GCAttachment
}

// Parse reads a plugin's standard input. Beside an error, which joins every problem, it still
// returns all that could be read: DEL has to work with whatever it gets.
func Parse(data []byte) (*Config, error) {
	pinned, pinnedErr := findPinned()
	if pinnedErr != nil {
		pinned = []byte("{}") // Not even a failing call may choose where it logs.
	}
	c, err := ParseUnder(data, pinned)
	return c, errors.Join(pinnedErr, err)
}

// ParseUnder is [Parse] with the content of pinned.json, which is nil where there is none.
func ParseUnder(data, pinned []byte) (*Config, error) {
	o := strictjson.Parse(data, "")
	// Without these keys, no workload is protected less.
	o.AllowNull("prevResult", "runtimeConfig", "masquerade", "gateways", "passSecrets", "timeout", "stateDir", "logFile", "logLevel")
	var pinnedDefaults *strictjson.Object
	if pinned != nil {
		pinnedDefaults = pin(o, pinned)
	}
	if len(data) > MaxSize {
		o.Report(fault.New(fault.BadConfig, "the configuration has %d bytes, and the limit is %d", len(data), MaxSize))
	}
	c := &Config{
		CNIVersion: o.String("cniVersion", ""),
		Name:       o.String("name", ""),
		Masquerade: o.Bool("masquerade"),
		Policy: resolve.Policy{
			RequireSecret: o.Bool("requireSecret"), Lookup: resolve.ReadLookup(o),
		},
		StateDir: o.Path("stateDir", DefaultStateDir),
		LogFile:  o.Path("logFile", ""),
	}
	// OneOf has reported a level that is none of these.
	if c.LogLevel.UnmarshalText([]byte(o.OneOf("logLevel", "warn", "debug", "info", "warn", "error"))) != nil {
		c.LogLevel = slog.LevelWarn
	}
	c.readTunnel(o.Object("tunnel"))
	c.readWorkload(o, pinnedDefaults)
	c.readPrevResult(o)
	c.readGCList(o)

	// A pinned list is for every network of the node, chained ones too.
	if pinned != nil && c.Delegate == nil {
		c.PassSecrets = nil
	}
	if len(c.PassSecrets) > 0 && c.Delegate == nil {
		o.Invalid("passSecrets", "there is no delegate that could get these fields: add one, or remove the key")
	}
	if c.Engine == spec.EngineNone && len(c.PassSecrets) == 0 {
		o.Invalid("tunnel.engine", "can be none only with passSecrets, since a workload with a secret would run in clear")
	}
	refuseSlips(o)
	return c, o.Err()
}

func (c *Config) readTunnel(o *strictjson.Object) {
	c.TunnelName = o.String("name", "wg0")
	// The kernel would expand a '%' into a number.
	if utils.ValidateInterfaceName(c.TunnelName) != nil || !placeholder.IsName(c.TunnelName) || c.TunnelName == "lo" {
		o.Invalid("name", "must be an interface name of at most 15 letters, digits, '.', '_' and '-', other than lo")
	}
	c.Engine = spec.Engine(o.OneOf("engine", "auto", "auto", "kernel", "userspace", "none"))
	c.ShutDockerResolver = o.Bool("shutDockerResolver")
	c.RefuseSharedKey = !o.Has("refuseSharedKey") || o.Bool("refuseSharedKey")
	c.ShareWhen = resolve.ShareWhen(o.OneOf("shareWhen", "never", "never", string(resolve.ShareOneFile), string(resolve.ShareHeldKey)))
	o.RefuseUnknown()
}

// readWorkload reads the sources of settings, their policy, and the delegate that gets the outcome.
func (c *Config) readWorkload(o, pinnedDefaults *strictjson.Object) {
	args := o.Object("args")
	runtime := o.Object("runtimeConfig")
	argsCNI := args.Object("cni")
	runtime.AllowNull(AnnotationsCapability)
	job := settings.SharedLayer(argsCNI, settings.FromArgsCNI)
	job.Job = true
	c.Defaults = []settings.Layer{settings.DefaultsLayer(o.Object("defaults"), settings.FromDefaults)}
	c.Overrides = []settings.Layer{job, settings.SharedLayer(runtime, settings.FromRuntimeConfig)}
	if pinnedDefaults != nil {
		// Whoever wrote this configuration is then no more than a job.
		c.Defaults[0].Job = true
		c.Overrides[1].Job = true
		c.Defaults = slices.Insert(c.Defaults, 0, settings.DefaultsLayer(pinnedDefaults, settings.FromPinned))
	}

	if slices.Contains(runtime.Keys(), AnnotationsCapability) {
		c.Annotations = map[string]string{}
		raw := runtime.Raw(AnnotationsCapability)
		if raw != nil && json.Unmarshal(raw, &c.Annotations) != nil {
			o.Report(fault.New(fault.Undecodable, "%s: must map strings to strings", runtime.Place(AnnotationsCapability)))
		}
	}

	c.Allow = settings.DefaultAllow(c.ForcesSecret(), c.Orchestrated())
	if o.Has("allow") {
		c.Allow = settings.ReadAllow(o.Object("allow"))
	}
	c.Allow.Add(settings.ReadAllow(o.Object("allowAlso")))
	// Under a pinned policy, a job may have written the key tunnel.
	if _, isAllowed := c.Allow[settings.Share]; pinnedDefaults != nil && !isAllowed {
		c.ShareWhen = ""
	}

	c.Chained = !o.Has("delegate")
	if !c.Chained {
		shared := delegate.Shared{
			CNIVersion: c.CNIVersion, Name: c.Name,
			Args: args.Fields(), ArgsCNI: settings.WithoutSettings(argsCNI), Runtime: settings.WithoutSettings(runtime),
		}
		// The delegate's configuration is kept in the state record, and annotations can hold anything.
		delete(shared.Runtime, AnnotationsCapability)
		c.Delegate = delegate.ReadTemplate(o.Object("delegate"), shared)
		c.DelegateRoutes = c.Delegate.Routes
	}
}

func (c *Config) readPrevResult(o *strictjson.Object) {
	if !o.Has("prevResult") {
		return
	}
	// Runtimes before 1.0.0 leave the version out of a result.
	fields := o.Object("prevResult").Fields()
	fields["cniVersion"] = o.Raw("cniVersion")
	data, _ := json.Marshal(fields)
	result, err := create.Create(c.CNIVersion, data)
	if err == nil {
		c.PrevResult, err = delegate.Upgrade(result)
	}
	if err != nil {
		o.Report(fault.New(fault.Undecodable, "prevResult: not a result of version %.16q: %w", c.CNIVersion, err))
	}
}

func (c *Config) readGCList(o *strictjson.Object) {
	for _, key := range gcListKeys {
		raw, listed := o.Fields()[key]
		if !listed {
			continue
		}
		var list []types.GCAttachment
		if json.Unmarshal(raw, &list) != nil {
			o.Report(fault.New(fault.Undecodable, "%s: must be a list of attachments", key))
		}
		c.Valid = append(append([]types.GCAttachment{}, c.Valid...), list...)
	}
}
