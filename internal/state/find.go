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
		keys, err := d.findOne(all, name)
		if err != nil {
			return nil, err
		}
		found = append(found, keep(keys, func(key Key) bool { return !slices.Contains(found, key) })...)
	}
	return found, nil
}

func (d Dir) findOne(all []Key, name string) ([]Key, error) {
	named := keep(all, func(key Key) bool { return d.isNamed(key, name) })
	if len(named) > 0 {
		return named, nil
	}
	begun := keep(all, func(key Key) bool { return name != "" && strings.HasPrefix(key.ContainerID, name) })
	if len(begun) == 0 {
		return nil, fault.New(fault.Unknown, "there is no workload %q: keybridgectl list shows their ids and names", name)
	}
	for _, key := range begun {
		if first := begun[0].ContainerID; key.ContainerID != first {
			return nil, fault.New(fault.Unknown, "%q is the start of both %s and %s: give more of the id", name, first, key.ContainerID)
		}
	}
	return begun, nil
}

func keep(keys []Key, wanted func(Key) bool) []Key {
	return slices.DeleteFunc(slices.Clone(keys), func(key Key) bool { return !wanted(key) })
}

func (d Dir) isNamed(key Key, name string) bool {
	if key.ContainerID == name || key.String() == name {
		return true
	}
	r, _ := d.Load(key) // One that is damaged goes by its id.
	if r == nil || name == "" {
		return false
	}
	secret := r.Revision().Secret
	if r.Name == name || secret == nil {
		return r.Name == name
	}
	workload := cmp.Or(secret.Pod, secret.Workload)
	return name == workload || name == secret.Namespace+"/"+workload
}
