package agent

import "sync"

// A pool runs functions in their order, a bounded number at a time. Unlike one that waits for a semaphore, a
// function in its queue has no goroutine, and on a full node there can be a thousand of them.
type pool struct {
	mu      sync.Mutex
	free    int
	waiting []func()
}

// start never waits. A nil pool has no bound.
func (p *pool) start(f func()) {
	if p == nil {
		go f()
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.waiting = append(p.waiting, f)
	if p.free > 0 {
		p.free--
		go p.drain()
	}
}

func (p *pool) drain() {
	for f := p.next(); f != nil; f = p.next() {
		f()
	}
}

// next gives the caller's place back if nothing waits.
func (p *pool) next() func() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiting) == 0 {
		p.waiting = nil
		p.free++
		return nil
	}
	f := p.waiting[0]
	p.waiting = p.waiting[1:]
	return f
}
