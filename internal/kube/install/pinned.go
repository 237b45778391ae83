package install

import (
	"encoding/json"
	"errors"
	"os"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// Facts is what the installer adds to the operator's policy.
type Facts struct {
	NodeName, Kubeconfig string
	// ClusterCIDRs go around every tunnel.
	ClusterCIDRs []string
	// ClusterDNS is the default for zones. Without it, ClusterCIDRs make dns default to keep.
	ClusterDNS []string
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
	fallBack := func(object map[string]json.RawMessage, key string, value any) {
		if object[key] == nil {
			object[key], _ = json.Marshal(value)
		}
	}
	for key, list := range map[string][]string{"bypass": facts.ClusterCIDRs, "zones": facts.ClusterDNS} {
		if len(list) == 0 {
			continue
		}
		if defaults[key] != nil {
			policy.Invalid("defaults."+key,
				"is given beside the ConfigMap's CLUSTER_CIDRS or CLUSTER_DNS: put the whole list in one of the two")
		}
		fallBack(defaults, key, list)
	}
	if len(facts.ClusterCIDRs) > 0 && defaults["zones"] == nil {
		fallBack(defaults, "dns", "keep")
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
