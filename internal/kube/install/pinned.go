package install

import (
	"encoding/json"
	"errors"
	"os"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// Facts is what the installer adds to the operator's policy.
type Facts struct {
	NodeName, Kubeconfig string
	// Bypass has the cluster's ranges, and Zones its domain and resolver. They are the defaults of those settings.
	Bypass, Zones ClusterList
}

// A ClusterList is a fact about the cluster, which the operator can give.
type ClusterList struct {
	Given []string
	// Find, which may be nil, is called if neither Given nor the policy has the list.
	Find func() ([]string, error)
}

// Pinned makes a valid pinned.json from the operator's policy file, whose path may be empty.
func Pinned(policyPath string, facts Facts) (_ []byte, err error) {
	text := []byte("{}")
	if policyPath != "" {
		text, err = os.ReadFile(policyPath)
		if err != nil {
			return nil, err
		}
	}
	return PinnedFrom(text, facts)
}

// PinnedFrom is [Pinned] for the text of a policy.
func PinnedFrom(text []byte, facts Facts) (_ []byte, err error) {
	policy := strictjson.Parse(text, "policy")
	fields := policy.Fields()
	defaults := policy.Object("defaults").Fields()
	err = errors.Join(facts.Bypass.addTo(defaults, "bypass", "CLUSTER_CIDRS"), facts.Zones.addTo(defaults, "zones", "CLUSTER_DNS"))
	if err != nil {
		return nil, err
	}
	if defaults["bypass"] != nil && defaults["zones"] == nil {
		// The ranges lead to the cluster's resolver, which a pod whose secret names no DNS server would ask for every name.
		fallBack(defaults, "dns", settings.DNSTunnel)
	}
	fields["defaults"], _ = json.Marshal(defaults)
	orchestrator := map[string]string{"type": "kubernetes", "nodeName": facts.NodeName}
	if facts.Kubeconfig != "" {
		orchestrator["kubeconfig"] = facts.Kubeconfig
	}
	fallBack(fields, "orchestrator", orchestrator)
	fallBack(fields, "store", map[string]string{"type": "kubernetes"})
	data, _ := json.MarshalIndent(fields, "", "  ")
	_, err = config.ParsePolicy(data)
	return append(data, '\n'), errors.Join(policy.Err(), err)
}

// addTo makes the list the default of a setting. variable is the list's name in the ConfigMap.
func (l ClusterList) addTo(defaults map[string]json.RawMessage, setting, variable string) (err error) {
	list := l.Given
	switch inPolicy := defaults[setting] != nil; {
	case inPolicy && len(list) > 0:
		return fault.New(fault.BadConfig, "policy.defaults.%s is given beside the ConfigMap's %s: put the whole list in one of the two",
			setting, variable)
	case !inPolicy && len(list) == 0 && l.Find != nil:
		list, err = l.Find()
	}
	if len(list) > 0 {
		fallBack(defaults, setting, list)
	}
	return err
}

// fallBack sets a key that the operator has left out.
func fallBack(object map[string]json.RawMessage, key string, value any) {
	if object[key] == nil {
		object[key], _ = json.Marshal(value)
	}
}
