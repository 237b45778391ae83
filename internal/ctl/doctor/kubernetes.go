package doctor

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cidr"
	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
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

// podRange finds a default bypass that has the services' range without the pods'. A headless Service
// gives out a pod's own address, and so does every Service under socket load balancing.
func podRange(c *config.Config) error {
	values, err := settings.Merge(c.Defaults).Values()
	if err != nil || len(values.Bypass) == 0 {
		return err
	}
	reports, _ := reconcile.Inspect(state.Dir(c.StateDir)) // The check of the attachments reports it.
	for _, r := range reports {
		for _, address := range r.Addresses {
			if !cidr.Set(values.Bypass).Contains(address.Addr()) {
				return fmt.Errorf("a pod has the address %s, which tunnelled pods cannot reach, so headless Services hang: "+
					"add the pods' range to CLUSTER_CIDRS", address.Addr())
			}
		}
	}
	return nil
}
