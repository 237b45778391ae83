package delegate

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// since maps each newer verb to the version of the specification that added it.
var since = map[string]string{"CHECK": "0.4.0", "STATUS": "1.1.0", "GC": "1.1.0"}

func atLeast(have, want string) bool {
	ok, _ := version.GreaterThanOrEqualTo(have, want) // Text that is not a version counts as older than all.
	return ok
}

func (r Runner) version() (text string) {
	_ = json.Unmarshal(r.Config["cniVersion"], &text) // ReadTemplate wrote it.
	return text
}

// Version returns the newest version of the specification that the delegate and its IPAM plugin both
// speak, up to the network's.
func (r Runner) Version(ctx context.Context) (string, error) {
	common := slices.DeleteFunc(slices.Clone(version.All.SupportedVersions()), func(v string) bool { return !atLeast(r.version(), v) })
	for _, plugin := range slices.DeleteFunc([]string{r.Type, r.IPAM}, func(name string) bool { return name == "" }) {
		path, err := r.find(plugin)
		if err != nil {
			return "", err
		}
		info, err := invoke.GetVersionInfo(ctx, path, &process{Runner: r})
		if err != nil {
			return "", failed(plugin, "VERSION", err)
		}
		common = slices.DeleteFunc(common, func(v string) bool { return !slices.Contains(info.SupportedVersions(), v) })
		if len(common) == 0 {
			return "", fault.New(fault.Code(types.ErrIncompatibleCNIVersion),
				"the plugin %q speaks only CNI %.80q: raise the network's cniVersion", plugin, info.SupportedVersions())
		}
	}
	return common[len(common)-1], nil
}

// older returns a runner for an older version, if that would cure a verb's failure. Plugins are
// asked for their versions only now, which spares the current ones two more starts for every call.
func (r Runner) older(ctx context.Context, verb string, failure error) (_ Runner, ok bool) {
	// To a verb that it does not know, a plugin says that its environment or its container id is wrong.
	code := fault.CodeOf(failure)
	if code != fault.Code(types.ErrIncompatibleCNIVersion) && (code != fault.BadArgs && code != fault.Unknown || since[verb] == "") {
		return r, false
	}
	spoken, err := r.Version(ctx)
	if err != nil || spoken == r.version() {
		return r, false
	}
	r.Call = r.with(object{"cniVersion": encode(spoken)})
	return r, true
}
