package main

import (
	"slices"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/runner/oci"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// find returns the attachments of the workloads with these names, or all for none. A container that has joined
// another's network has no attachment, and stands for the one whose tunnel it is in.
func (c *cli) find(names ...string) ([]state.Key, error) {
	keys, err := c.dir().Find(names...)
	if fault.CodeOf(err) != fault.Unknown {
		return keys, err
	}
	all, _ := c.dir().All() // Find has just listed them.
	names = slices.Clone(names)
	for _, container := range oci.AllRunning() {
		i := slices.Index(names, container.Name)
		if i < 0 {
			continue
		}
		owner := container.TunnelOwner()
		if j := slices.IndexFunc(all, func(key state.Key) bool { return key.Owner() == owner }); j >= 0 {
			names[i] = all[j].String()
		}
	}
	return c.dir().Find(names...)
}
