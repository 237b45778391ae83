package agent

import (
	"sync"
	"time"
)

// outageLasts spans a resync over a full node.
const outageLasts = 10 * time.Second

// outages keeps a store or gateway that is away from holding up each of its tunnels in turn. It is this process's
// own: background work has shorter timeouts than ADD, which must not give up on a server for that.
type outages struct {
	mu    sync.Mutex
	began map[string]time.Time
}

func (o *outages) Recent(host string) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return time.Since(o.began[host]) < outageLasts
}

func (o *outages) Begin(host string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.began == nil {
		o.began = map[string]time.Time{}
	}
	o.began[host] = time.Now()
}

func (o *outages) End(host string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.began, host)
}
