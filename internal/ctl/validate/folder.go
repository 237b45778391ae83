package validate

import (
	"context"
	"encoding/json"
	"fmt"
	"path/filepath"

	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// folder says what ADD would make of a secret's folder, under the settings in args, which may be nil.
func (c *checker) folder(path string, args *string) {
	p, warnings, err := c.propose(path, args)
	c.report(Error, path, "", err)
	c.warnEach(path, "", warnings)
	if err != nil {
		return
	}
	c.report(Remark, path, "", fmt.Errorf("servers: %d; left out by the setting servers: %d; unusable: %d",
		len(p.Spec.Servers), len(p.Unselected), len(p.Unusable)))
}

func (c *checker) propose(path string, args *string) (*spec.Proposal, []string, error) {
	lookup, err := c.lookupOf(path)
	if err != nil {
		return nil, nil, err
	}
	item, err := lookup.Store.Fetch(context.Background(), store.Ref{})
	if err != nil {
		return nil, nil, err
	}
	var values settings.Values
	if args != nil {
		values, _ = settings.Merge([]settings.Layer{settings.ArgsLayer(soundPairs(*args).Get)}).Values() // Their own check reports it.
	}
	p, warnings, err := lookup.Propose("", item, values)
	return p, append(item.Warnings, warnings...), err
}

// lookupOf returns the store that is just that folder. Its tickets may name the gateways of the first network.
func (c *checker) lookupOf(path string) (resolve.Lookup, error) {
	path, _ = filepath.Abs(path) // It has been found from here.
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return resolve.Lookup{}, err
	}
	config, _ := json.Marshal(map[string]map[string]string{"store": {"file": path}})
	lookup, err := resolve.ParseLookup(config)
	if len(c.networks) > 0 {
		lookup.Gateways = c.networks[0].Config.Gateways
	}
	return lookup, err
}
