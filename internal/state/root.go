package state

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file lets an ordinary user ask two things of root's state folder: whether it has tunnels, and whether one of them
// uses a key that the user has. The user can list no folder there, and open no file.

// RootDir is root's state folder, unless a network names another.
const RootDir Dir = "/run/keybridge"

func (d Dir) showClaims() {
	if d != RootDir {
		return
	}
	for _, folder := range []string{string(d), filepath.Join(string(d), keysFolder)} {
		_ = os.Chmod(folder, 0o711) // At worst a user's run is not refused.
	}
}

// RootHolds reports whether a tunnel of root's has a key claim.
func RootHolds(claim spec.KeyClaim) bool {
	_, err := os.Lstat(filepath.Join(string(RootDir), keysFolder, digest(claim.String())))
	return err == nil
}

// RootHasTunnels goes by the folder's count of links, which each claim adds to.
func RootHasTunnels() bool {
	const whenEmpty = 2
	var folder unix.Stat_t
	err := unix.Stat(filepath.Join(string(RootDir), keysFolder), &folder)
	return err == nil && folder.Nlink > whenEmpty
}
