package oci

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/tailscale/hujson"
)

// This file is the OCI hook that podman runs for every container with an annotation that looks like keybridge's.
// keybridge-runc takes it out of the bundles that it is given, so it runs only where podman has used another runtime.
// crun discards what a hook says and shows its path, so the hook is a link to this program whose name gives the cure.

// hookVerb is the hook's only argument. No runtime has such a verb.
const hookVerb = "keybridge-hook"

var errOtherRuntime = errors.New("this container has a keybridge annotation, and would run in clear, " +
	"since its runtime is not keybridge-runc: " +
	"run sudo keybridgectl setup and make the container anew, or add --runtime keybridge-runc")

// runHook gets the container's state on its standard input.
func runHook() error {
	var s containerState
	if err := json.NewDecoder(os.Stdin).Decode(&s); err != nil {
		return fmt.Errorf("%s is for podman, which gives it a container's state: %w", hookVerb, err)
	}
	b, err := readBundle(s.Bundle)
	// CRI-O reads the same folder of hooks, and calls the plugin itself.
	if err != nil || !b.isPodmans() || !b.asksForTunnel() {
		return err
	}
	owner, err := tunnelOwner(s.netns())
	if owner != "" || err != nil {
		return err
	}
	return errOtherRuntime
}

func isOwnHook(item hujson.Value) bool {
	var hook struct{ Args []string }
	return json.Unmarshal(item.Pack(), &hook) == nil && slices.Contains(hook.Args, hookVerb)
}
