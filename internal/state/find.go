package state

import (
	"cmp"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// Find returns the attachments of the workloads with these names, or all of them for none. A name is a
// container's id, a workload's name with or without its namespace, or else the start of one id.
func (d Dir) Find(names ...string) (found []Key, err error) {
	all, err := d.All()
	if err != nil || len(names) == 0 {
		return all, err
	}
	for _, name := range names {
		keys := slices.DeleteFunc(slices.Clone(all), func(key Key) bool { return !d.isNamed(key, name) })
		if len(keys) == 0 && name != "" {
			keys = slices.DeleteFunc(slices.Clone(all), func(key Key) bool { return !strings.HasPrefix(key.ContainerID, name) })
			if i := slices.IndexFunc(keys, func(key Key) bool { return key.ContainerID != keys[0].ContainerID }); i >= 0 {
				return nil, fault.New(fault.Unknown, "%q is the start of both %s and %s: give more of the id", name, keys[0].ContainerID, keys[i].ContainerID)
			}
		}
		if len(keys) == 0 {
			return nil, fault.New(fault.Unknown, "there is no workload %q: keybridgectl list shows their ids and names", name)
		}
		found = append(found, slices.DeleteFunc(keys, func(key Key) bool { return slices.Contains(found, key) })...)
	}
	return found, nil
}

func (d Dir) isNamed(key Key, name string) bool {
	if key.ContainerID == name || key.String() == name {
		return true
	}
	r, _ := d.Load(key) // One that is damaged goes by its id.
	if r == nil || name == "" {
		return false
	} else if r.Name == name || r.Secret == nil {
		return r.Name == name
	}
	workload := cmp.Or(r.Secret.Pod, r.Secret.Workload)
	return name == workload || name == r.Secret.Namespace+"/"+workload
}
