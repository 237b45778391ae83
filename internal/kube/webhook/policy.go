package webhook

import (
	"fmt"
	"log/slog"
	"sync"

	"github.com/keybridge-cni/keybridge/internal/cni/config"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/kube/install"
	"github.com/keybridge-cni/keybridge/internal/settings"
)

// A PolicyFile is the operator's part of pinned.json. The nodes follow it without a restart, and keep the
// last version that was good, so the webhook does the same.
type PolicyFile struct {
	Path string
	// Defaults are the webhook's own, which the policy must allow.
	Defaults settings.Layer
	Log      *slog.Logger

	mu   sync.Mutex
	good *config.Config
	last fault.Last
}

// Read returns the last good policy, which is nil before there is one, and what is wrong with the file now.
func (f *PolicyFile) Read() (*config.Config, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	c, err := f.parse()
	if err == nil {
		f.good = c
	}
	if f.last.IsNew(err) {
		f.Log.Error("the policy cannot be used: " + fault.Message(err))
	}
	return f.good, err
}

func (f *PolicyFile) parse() (*config.Config, error) {
	pinned, err := install.Pinned(f.Path, install.Facts{})
	if err != nil {
		return nil, err
	}
	c, err := config.ParsePolicy(pinned)
	if err != nil {
		return nil, err
	}
	if err := c.Allow.Check([]settings.Layer{f.Defaults}, nil); err != nil {
		return nil, fmt.Errorf("--default: %s", fault.Message(err))
	}
	return c, nil
}

// Ready fails until there has been a good policy. That stops a rollout with a bad policy, and leaves the old replicas running.
func (f *PolicyFile) Ready() error {
	c, err := f.Read()
	if c == nil {
		return err
	}
	return nil
}
