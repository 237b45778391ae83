// Package syspath finds the system's programs for a process that a container engine has started.
package syspath

import (
	"os/exec"
	"path/filepath"
)

// Find searches beyond PATH, which an engine may have emptied. It returns nothing for a program that is missing.
func Find(name string) string {
	for _, folder := range []string{"", "/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin"} {
		if path, err := exec.LookPath(filepath.Join(folder, name)); err == nil {
			return path
		}
	}
	return ""
}
