// Package delegate builds and runs the calls to the plugin that makes the interface.
package delegate

import (
	"bytes"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

// secretsKey is where passSecrets puts its fields in runtimeConfig.
const secretsKey = "secrets"

const (
	bridge            = "bridge"
	ipArg, gatewayArg = "IP", "GATEWAY"
)

// object is JSON that keybridge passes on without reading it.
type object = map[string]json.RawMessage

// Shared is what the delegate inherits from keybridge's own configuration.
type Shared struct {
	CNIVersion, Name       string
	Args, ArgsCNI, Runtime object
}

// Template is the "delegate" object, before a workload's values are put in.
type Template struct {
	// Routes is set when the delegate gives the node an address on the workload's link.
	Routes  bool
	call    Call
	runtime object
}

// Call is all that is needed to run the delegate again, and so holds no secret. The state record stores it.
type Call state.Delegate

// ReadTemplate reads the "delegate" object. Its other keys are the delegate's business.
func ReadTemplate(o *strictjson.Object, shared Shared) *Template {
	o.AllowNull("isGateway", "isDefaultGateway", "ipam", "ipMasq", "macspoofchk", "runtimeConfig", "args")
	t := &Template{
		Routes: o.Bool("isGateway") || o.Bool("isDefaultGateway"),
		call: Call{
			Type:      o.String("type", bridge),
			IPAM:      o.Object("ipam").String("type", ""),
			HostRules: o.Bool("ipMasq") || o.Bool("macspoofchk"),
			Config:    o.Fields(),
		},
		runtime: overlay(o.Object("runtimeConfig").Fields(), shared.Runtime),
	}
	if !placeholder.IsName(t.call.Type) || t.call.Type == "keybridge" {
		o.Invalid("type", "must be the file name of another plugin, such as bridge")
	}
	delete(t.runtime, secretsKey)

	ownArgs := o.Object("args")
	args := overlay(ownArgs.Fields(), shared.Args)
	setObject(args, "cni", overlay(ownArgs.Object("cni").Fields(), shared.ArgsCNI))
	config := t.call.Config
	setObject(config, "args", args)
	config["type"] = encode(t.call.Type)
	config["name"] = encode(shared.Name)
	config["cniVersion"] = encode(shared.CNIVersion)
	return t
}

// Call puts in a workload's merged values. Each travels one way only, because
// host-local would take the union of every place where it finds an address.
func (t *Template) Call(values settings.Values, args cniargs.Args) *Call {
	call := t.call
	call.Config = maps.Clone(call.Config)
	call.Args = foreignArgs(args)
	runtime := maps.Clone(t.runtime)
	if len(values.IPs) > 0 {
		var ips []string
		for _, ip := range values.IPs {
			ips = append(ips, ip.Text)
		}
		// static pairs a gateway only with the addresses in CNI_ARGS.
		_, hasGateway := args.Get(gatewayArg)
		if hasGateway && call.IPAM == "static" {
			call.Args += ";" + ipArg + "=" + strings.Join(ips, ",")
		} else {
			runtime["ips"] = encode(ips)
		}
	}
	if values.MAC != nil {
		runtime["mac"] = encode(values.MAC.String())
	}
	if values.VLAN != 0 {
		call.Config["vlan"] = encode(values.VLAN)
	}
	setObject(call.Config, "runtimeConfig", runtime)
	return &call
}

// with returns a copy of the call with more keys in its configuration.
func (c Call) with(more object) *Call {
	c.Config = overlay(c.Config, more)
	return &c
}

// withRuntime returns a copy of the call with more in its runtimeConfig.
func (c *Call) withRuntime(more object) *Call {
	runtime := object{}
	_ = json.Unmarshal(c.Config["runtimeConfig"], &runtime) // It is absent, or Template.Call wrote it.
	return c.with(object{"runtimeConfig": encode(overlay(runtime, more))})
}

// Repeating returns a call that asks for the addresses and the MAC of an earlier result, which the runtime still
// has. Other IPAM plugins than host-local give the same by themselves, or cannot be asked.
func (c *Call) Repeating(earlier *current.Result, ifName string) *Call {
	wishes := object{}
	if c.IPAM == "host-local" {
		wishes["ips"] = encode(Addresses(earlier))
	}
	for _, link := range earlier.Interfaces {
		if link.Name == ifName && link.Sandbox != "" && link.Mac != "" {
			wishes["mac"] = encode(link.Mac)
		}
	}
	return c.withRuntime(wishes)
}

// Bridge returns the name of the node's bridge, or nothing if the delegate is another plugin.
func (c *Call) Bridge() string {
	if c.Type != bridge {
		return ""
	}
	name := "cni0"
	_ = json.Unmarshal(c.Config["bridge"], &name) // It is absent, or bridge will refuse it.
	return name
}

// SameInterface reports whether both calls ask for the same interface, or neither for any. Of Args
// only the addresses count: the rest describes the workload, and differs between a runtime's tries.
func (c *Call) SameInterface(other *Call) bool {
	if c == nil || other == nil {
		return c == other
	}
	return bytes.Equal(encode(c.Config), encode(other.Config)) && slices.Equal(c.addressArgs(), other.addressArgs())
}

func (c *Call) addressArgs() []string {
	return slices.DeleteFunc(slices.Sorted(strings.SplitSeq(c.Args, ";")), func(pair string) bool {
		return !strings.HasPrefix(pair, ipArg+"=") && !strings.HasPrefix(pair, gatewayArg+"=")
	})
}

// foreignArgs keeps the pairs that are not keybridge's and that the CNI library can parse.
func foreignArgs(args cniargs.Args) string {
	own := append(settings.ArgKeys(), "IgnoreUnknown")
	pairs := []string{"IgnoreUnknown=1"}
	for _, p := range args {
		if !slices.Contains(own, p.Key) && !strings.Contains(p.Value, "=") {
			pairs = append(pairs, p.Key+"="+p.Value)
		}
	}
	return strings.Join(pairs, ";")
}

func overlay(under, over object) object {
	merged := maps.Clone(under)
	maps.Copy(merged, over)
	return merged
}

func setObject(parent object, key string, value object) {
	delete(parent, key)
	if len(value) > 0 {
		parent[key] = encode(value)
	}
}

// encode is for values that always have a JSON form.
func encode(value any) json.RawMessage {
	data, _ := json.Marshal(value)
	return data
}
