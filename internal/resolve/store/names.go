package store

import (
	"slices"
	"strings"
)

// Role says what a field is, by its name. Folders in a name end in a slash.
type Role int

// The roles.
const (
	// Other is a field that is no WireGuard file.
	Other Role = iota
	// Spare is a WireGuard file in a subfolder, or with an odd suffix. It may be somebody's backup.
	Spare
	// Server is a *.conf at the top.
	Server
)

// RoleOf returns the role of the field with that name.
func RoleOf(name string) Role {
	parts := strings.Split(name, "/")
	switch {
	case slices.ContainsFunc(parts, IsHidden):
		return Other
	case len(parts) == 1 && strings.HasSuffix(name, ".conf"):
		return Server
	case Stem(name) != strings.ToLower(name):
		return Spare
	}
	return Other
}

// IsHidden is true of what a Kubernetes volume, an editor or a Mac's archiver leaves in a folder.
func IsHidden(name string) bool { return strings.HasPrefix(name, ".") || name == "__MACOSX" }

// Stem returns a name in lower case, without a WireGuard file's suffix.
func Stem(name string) string {
	name = strings.ToLower(name)
	if stem, ok := strings.CutSuffix(name, ".conf.txt"); ok {
		return stem
	}
	return strings.TrimSuffix(name, ".conf")
}
