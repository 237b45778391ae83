package validate

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hashicorp/nomad/api"

	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

// A job is a Nomad job, with the file that it came from.
type job struct {
	*api.Job
	source string
}

// parseJob reads the JSON of nomad job run -output. It returns nil for any other JSON.
func parseJob(data []byte) (*api.Job, error) {
	var top struct{ Job, TaskGroups json.RawMessage }
	if json.Unmarshal(data, &top) != nil || top.Job == nil && top.TaskGroups == nil {
		return nil, nil
	}
	if top.Job != nil {
		data = top.Job
	}
	parsed := new(api.Job)
	err := json.Unmarshal(data, parsed)
	if err != nil || parsed.ID == nil || slices.Contains(parsed.TaskGroups, nil) {
		return nil, errors.New("this is not a job as nomad job run -output prints it")
	}
	return parsed, nil
}

// valueOr reads one of the job's optional fields.
func valueOr[T any](field *T, fallback T) T {
	if field == nil {
		return fallback
	}
	return *field
}

func (c *checker) job(j job) {
	for _, group := range j.TaskGroups {
		for _, network := range group.Networks {
			if network != nil {
				c.groupNetwork(j, group, network)
			}
		}
	}
}

func (c *checker) groupNetwork(j job, group *api.TaskGroup, block *api.NetworkResource) {
	place := fmt.Sprintf("group %q: ", valueOr(group.Name, ""))
	given := valueOr(block.CNI, api.CNIConfig{}).Args
	name, isCNI := strings.CutPrefix(block.Mode, "cni/")
	networks := slices.DeleteFunc(slices.Clone(c.networks), func(n *conflist.Network) bool { return !isCNI || n.Name != name })

	args, secretIsOpen := c.checkableArgs(j.source, place, given)
	wantsKeybridge := slices.ContainsFunc(slices.Collect(maps.Keys(given)), func(key string) bool {
		return strings.HasPrefix(strings.ToUpper(key), "KEYBRIDGE_")
	})
	switch {
	case len(networks) > 0:
	case !wantsKeybridge:
		return
	case isCNI && len(c.networks) == 0:
		c.warn(j.source, "%sgive the conflist of %q too, to check that it calls keybridge and allows these arguments", place, name)
	default:
		c.report(Error, j.source, place, fmt.Errorf(
			"it has KEYBRIDGE_ arguments, but the mode %q does not call keybridge, so it would run in clear: "+
				"use cni/ and the network's name", block.Mode))
	}

	// As Nomad adds them. The allocation's id shows a conflist that lacks its orchestrator.
	args = append(args, cniargs.Pair{Key: "IgnoreUnknown", Value: "true"}, cniargs.Pair{Key: "NOMAD_ALLOC_ID", Value: "id"})
	_, err := cniargs.Encode(args)
	c.report(Error, j.source, place+"cni.args: ", err)
	id := identity.Identity{
		Namespace: valueOr(j.Namespace, "default"), Workload: *j.ID, Group: valueOr(group.Name, ""), Index: "0", Node: "first-node",
	}
	r := request{source: j.source, place: place, args: slices.DeleteFunc(args, isUnsound), partial: err != nil || secretIsOpen, id: &id}
	for _, network := range networks {
		p := c.mergeSettings(network, r)
		// Replicas can share a ticket.
		mayBeTicket := len(network.Config.Gateways) > 0 || network.Config.NodeTicket != ""
		if p != nil && p.Secret != nil && !mayBeTicket {
			c.sharedKey(j, group, place, p)
		}
	}
}

// checkableArgs leaves out the settings that Nomad interpolates on the node. secretIsOpen says that the secret is one of them.
func (c *checker) checkableArgs(source, place string, given map[string]string) (args cniargs.Args, secretIsOpen bool) {
	for _, key := range slices.Sorted(maps.Keys(given)) {
		isInterpolated := strings.Contains(key+given[key], "${")
		if isInterpolated {
			c.warn(source, "%sthe value of %.40q is interpolated on the node, and cannot be checked until it runs", place, key)
		}
		// A mistyped key is wrong whatever its value.
		if isInterpolated && slices.Contains(settings.ArgKeys(), key) {
			secretIsOpen = secretIsOpen || key == "KEYBRIDGE_SECRET"
			continue
		}
		args = append(args, cniargs.Pair{Key: key, Value: given[key]})
	}
	return args, secretIsOpen
}

func isUnsound(pair cniargs.Pair) bool {
	_, err := cniargs.Encode(cniargs.Args{pair})
	return err != nil
}

func (c *checker) sharedKey(j job, group *api.TaskGroup, place string, p *resolve.Workload) {
	first, second := p.Location, p.Secret.Identity
	second.Index = "1"
	cure := "use {index} in the secret's name, or {node} and share"
	// Members of one hub share a key on purpose, but each node needs its own.
	isShared := p.Values.Share == settings.ShareYes
	if isShared {
		second.Node = "second-node"
		cure = "use {node} in the secret's name, unless they all run on one node"
	}
	if valueOr(group.Count, 1) > 1 && p.Locate(second) == nil && p.Location == first {
		c.warn(j.source, "%sall %d replicas would share one key, and the gateway answers only one: %s", place, *group.Count, cure)
	}
	canaries := valueOr(valueOr(j.Update, api.UpdateStrategy{}).Canary, 0)
	if valueOr(valueOr(group.Update, api.UpdateStrategy{}).Canary, canaries) > 0 && !isShared {
		c.warn(j.source, "%sa canary repeats a running replica's index, and so its key: set canary to 0", place)
	}
}
