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
	namesOf := map[Key][]string{}
	for _, key := range all {
		namesOf[key] = d.namesOf(key)
	}
	for _, name := range names {
		keys, err := findOne(all, namesOf, name)
		if err != nil {
			return nil, err
		}
		found = append(found, keep(keys, func(key Key) bool { return !slices.Contains(found, key) })...)
	}
	return found, nil
}

func findOne(all []Key, namesOf map[Key][]string, name string) ([]Key, error) {
	named := keep(all, func(key Key) bool { return name != "" && slices.Contains(namesOf[key], name) })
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

func (d Dir) namesOf(key Key) []string {
	names := []string{key.ContainerID, key.String()}
	r, _ := d.Load(key) // One that is damaged goes by its id.
	if r == nil {
		return names
	}
	who := r.Identity()
	workload := cmp.Or(who.Pod, who.Workload)
	return append(names, r.Name, workload, who.Namespace+"/"+workload)
}

// Describe names an attachment for people, as list does.
func (d Dir) Describe(key Key) string {
	r, _ := d.Load(key) // One that is damaged, or whose ADD has just begun, goes by its id.
	if r == nil {
		return key.ContainerID
	}
	who := r.Identity()
	switch {
	case who.Pod != "":
		return who.Namespace + "/" + who.Pod
	case r.Name != "":
		return r.Name
	}
	return key.ContainerID
}

// Label names an attachment in a log or a report. It gives the workload's name in the place of an id that a runtime has made up.
func (d Dir) Label(key Key) string {
	const shortestMadeUpID = 32
	if len(key.ContainerID) < shortestMadeUpID || key.IsHub() {
		return key.String()
	}
	if name := d.Describe(key); name != key.ContainerID {
		return name
	}
	return key.String()
}
