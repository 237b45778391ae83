package gateway

import (
	"os"
	"path/filepath"
	"time"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
)

// This file says when the log of connections is incomplete.

// loggingFile exists while the link may carry connections that are to be logged. It has last been changed when they last were.
const loggingFile = "logging"

func (g *Gateway) logsConnections() bool {
	return g.hasProfile(func(p config.Profile) bool { return p.LogsConnections })
}

func (g *Gateway) logGap(from time.Time, why string) {
	g.log.Warn("the log of connections is incomplete", "from", from, "to", time.Now(), "why", why)
}

// logGapSinceLastRun comes once the connections are watched again.
func (g *Gateway) logGapSinceLastRun() {
	info, err := os.Stat(filepath.Join(g.StateDir, loggingFile))
	if err == nil {
		g.logGap(info.ModTime(), "the kernel's link may have carried connections while the gateway was stopped")
	}
}

// noteLogging is called at each tick. A failure to write leaves an older time, and so only makes a gap look longer.
func (g *Gateway) noteLogging() {
	if unlogged := g.unlogged(); unlogged > g.lastUnlogged {
		g.logGap(g.lastLogging, "connections came too fast, or outlived their lease")
		g.lastUnlogged = unlogged
	}
	g.lastLogging = time.Now()
	path := filepath.Join(g.StateDir, loggingFile)
	if g.logsConnections() && g.device.Outlived() {
		_ = os.WriteFile(path, nil, 0o600)
	} else {
		_ = os.Remove(path)
	}
}
