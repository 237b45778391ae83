package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/kube/install"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
)

const notHere = "not wholly checked: this container lacks the rights, and the agent's has them"

func inPod() bool { return os.Getenv("KUBERNETES_SERVICE_HOST") != "" }

func canEnterNamespaces() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0
}

// clusterFacts finds what tunnelled pods lack to reach the cluster: the Services' ranges, its resolver, and the pods' range.
func clusterFacts(c *config.Config) error {
	defaults := settings.Merge(c.Defaults)
	values, err := defaults.Values()
	if err != nil {
		return err
	}
	// An empty list counts too, since the operator has chosen it.
	has := func(name settings.Name) bool {
		return slices.ContainsFunc(defaults, func(choice settings.Choice) bool { return choice.Name == name })
	}
	var problems []error
	if !has(settings.Bypass) {
		problems = append(problems, install.ErrNoRanges)
	}
	if !has(settings.Zones) && values.DNS != settings.DNSKeep {
		problems = append(problems, install.ErrNoResolver)
	}
	if len(values.Bypass) > 0 {
		problems = append(problems, podOutside(values.Bypass, state.Dir(c.StateDir)))
	}
	return errors.Join(problems...)
}

// podOutside finds a pod whose address is not in the cluster's ranges. A headless Service gives out such addresses,
// and socket load balancing turns every Service's address into one.
func podOutside(ranges []netip.Prefix, dir state.Dir) error {
	reports, _ := reconcile.Inspect(dir, resolve.Missing) // The check of the attachments reports it.
	for _, r := range reports {
		for _, address := range r.Addresses {
			if !cidr.Set(ranges).Contains(address.Addr()) {
				return fmt.Errorf("tunnelled pods cannot reach other pods, such as %s, which they need for headless Services, "+
					"and under Cilium's socket load balancing for every Service: "+
					"set the chart's clusterCIDRs, or CLUSTER_CIDRS in the ConfigMap, to %s and the pods' range", address.Addr(), ranges)
			}
		}
	}
	return nil
}
