package lab

import (
	"path/filepath"

	"github.com/stretchr/testify/require"
)

// Hubs returns the namespaces of the node's hubs.
func (l *Lab) Hubs() (hubs []*Host) {
	paths, _ := filepath.Glob(l.Path("state", "_hub", "*", "netns"))
	for _, path := range paths {
		hubs = append(hubs, HostAt(l, path))
	}
	return hubs
}

// Hub returns the namespace of the node's only hub.
func (l *Lab) Hub() *Host {
	l.Helper()
	hubs := l.Hubs()
	require.Len(l, hubs, 1)
	return hubs[0]
}

func (l *Lab) destroyHubs() {
	for _, hub := range l.Hubs() {
		hub.Destroy()
	}
}
