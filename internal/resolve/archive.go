package resolve

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
)

// This file decides, by their names alone, which of a secret's fields are servers.

// findFiles returns the servers' files, sorted by name and not read yet. The workload may use those that are
// selected, and the others only add to what is protected.
func findFiles(item store.Item, field string, patterns []string) (files []serverFile, warnings []string, err error) {
	names, spare := serverNames(item, field, patterns)
	if len(names) == 0 {
		return nil, nil, missingField(item, field, "store.field")
	}
	for _, name := range names {
		// A name goes into records and logs, so it must not be a file that was pasted in its place.
		if !isShowable(name) {
			return nil, nil, fault.New(fault.Unusable, "the name of a .conf field has over 255 characters, a line break or '=': rename it")
		}
		if err := item.Unread[name]; err != nil {
			return nil, nil, err
		}
		preference := max(firstMatch(patterns, name), 0)
		files = append(files, serverFile{name: name, isSelected: isSelected(patterns, name), preference: preference})
	}
	if !slices.ContainsFunc(files, func(f serverFile) bool { return f.isSelected }) {
		return nil, nil, fault.New(fault.Unusable, "servers matches none of the secret's, which are %s: correct the pattern",
			sample(slices.Concat(names, spare)))
	}
	for _, pattern := range patterns {
		fits := func(name string) bool { return matches(strings.TrimPrefix(pattern, "!"), name) }
		if !slices.ContainsFunc(names, fits) && !slices.ContainsFunc(spare, fits) {
			warnings = append(warnings,
				fmt.Sprintf("the pattern %q of servers matches none of the secret's, which are %s", pattern, sample(names)))
		}
	}
	if len(spare) > 0 && patterns == nil {
		warnings = append(warnings,
			fmt.Sprintf("passed over, since they may be backups: %s. To use them, name them in servers, as with *", sample(spare)))
	}
	return files, warnings, nil
}

// serverNames returns the field with that name, or else the WireGuard files. spare has the files that it leaves out as likely backups.
func serverNames(item store.Item, field string, patterns []string) (names, spare []string) {
	if _, ok := item.Secret.Field(field); ok {
		return []string{field}, nil
	}
	all := slices.AppendSeq(item.Secret.Names(), maps.Keys(item.Unread))
	slices.Sort(all)
	hasServer := slices.ContainsFunc(all, func(name string) bool { return store.RoleOf(name) == store.Server })
	for _, name := range all {
		role := store.RoleOf(name)
		switch {
		case role == store.Other:
		case role == store.Server || !hasServer || firstMatch(patterns, name) >= 0:
			names = append(names, name)
		default:
			spare = append(spare, name)
		}
	}
	return names, spare
}

func isExclusion(pattern string) bool { return strings.HasPrefix(pattern, "!") }

// isSelected lets an exclusion win, wherever it stands. Without other patterns, all that is not excluded is selected.
func isSelected(patterns []string, name string) bool {
	includesAll := true
	for _, pattern := range patterns {
		if isExclusion(pattern) && matches(pattern[1:], name) {
			return false
		}
		includesAll = includesAll && isExclusion(pattern)
	}
	return includesAll || firstMatch(patterns, name) >= 0
}

// firstMatch returns the index of the first pattern that includes a name, or -1.
func firstMatch(patterns []string, name string) int {
	return slices.IndexFunc(patterns, func(pattern string) bool { return !isExclusion(pattern) && matches(pattern, name) })
}

// matches reports whether a pattern fits a name, that name without its suffix, or one of its folders.
func matches(pattern, name string) bool {
	forms := []string{store.Stem(name)}
	for form := strings.ToLower(name); form != "." && form != "/"; form = path.Dir(form) {
		forms = append(forms, form)
	}
	return slices.ContainsFunc(forms, func(form string) bool {
		isMatch, _ := path.Match(pattern, form) // The setting's parser has checked it.
		return isMatch
	})
}

func isShowable(name string) bool { return len(name) <= 255 && !strings.ContainsAny(name, "=\n") }

// sample shows a few names from all over a list.
func sample(names []string) string {
	const shown = 6
	count := min(shown, len(names))
	quoted := make([]string, count)
	for i := range quoted {
		quoted[i] = "(a long name)"
		if name := names[i*len(names)/count]; isShowable(name) {
			quoted[i] = fmt.Sprintf("%q", name)
		}
	}
	if len(names) > count {
		return fmt.Sprintf("%s and %d more", strings.Join(quoted, ", "), len(names)-count)
	}
	return strings.Join(quoted, ", ")
}

func missingField(item store.Item, field, key string) error {
	const shown = 20
	names := slices.Concat(item.Secret.Names(), item.Litter)
	names = names[:min(len(names), shown)]
	for i, name := range names {
		// A file pasted where a field's name belongs would put its key here.
		if len(name) > 40 {
			names[i] = "(a long name)"
		}
	}
	if len(names) == 0 {
		return fault.New(fault.Missing, "the secret has no WireGuard file and no field %q: add one. "+
			"In a folder, files count only down to %d levels", field, store.MaxDepth)
	}
	return fault.New(fault.Missing, "there is no field %q, only %q: add it, or correct %s", field, names, key)
}
