package runner

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/firewall"
	"github.com/keybridge-cni/keybridge/internal/runner/admission"
	"github.com/keybridge-cni/keybridge/internal/state"
)

// This file keeps the rules that a namespace needs on the node. A firewall takes them away when it starts or reloads.

const partPorts datapath.Part = "published ports"

// ports is the namespace's table on the node. On an operator's network portmap publishes them. The table then
// only keeps public callers out, and shows by going missing that the node's rules have been flushed.
func (n *Namespace) ports() firewall.Ports {
	// The bridge has the subnet's first address, and the namespace its second.
	table := firewall.Ports{Name: n.Name, Bridge: n.Bridge, Address: n.Subnet.Addr().Next().Next()}
	for _, port := range n.Publish {
		table.Ports = append(table.Ports, port.forFirewall())
	}
	return table
}

func (n *Namespace) compareAdmission(ctx context.Context) []datapath.Difference {
	if n.Bridge == "" {
		return nil
	}
	return admission.Link{Name: n.Bridge}.Compare(ctx)
}

func (n *Namespace) publish() error {
	if len(n.Publish) == 0 {
		return nil
	}
	err := n.ports().Install()
	if err != nil || n.Bridge == "" {
		return err
	}
	// Then a caller on the node's loopback gets its replies.
	return os.WriteFile("/proc/sys/net/ipv4/conf/"+n.Bridge+"/route_localnet", []byte("1"), 0)
}

// compareNode returns what the node lacks for a namespace that is attached.
func (n *Namespace) compareNode(ctx context.Context) []datapath.Difference {
	differences := n.compareAdmission(ctx)
	if len(n.Publish) == 0 || n.ports().IsInstalled() {
		return differences
	}
	return append(differences, datapath.Difference{Part: partPorts, Apply: func() error {
		if err := n.addAgain(ctx, "portmap"); err != nil {
			return err
		}
		return n.publish()
	}})
}

// addAgain repeats the ADD of the plugins of one type that an operator's network chains. The built-in one has none.
func (n *Namespace) addAgain(ctx context.Context, pluginType string) error {
	c, err := n.attachment(nil)
	if err != nil {
		return err
	}
	for _, plugin := range c.List.Plugins {
		if plugin.Network.Type == pluginType {
			err = errors.Join(err, c.callAlone(ctx, "ADD", plugin))
		}
	}
	return err
}

// withdraw must come after DEL, since [Restore] skips the namespace only from then on.
func (n *Namespace) withdraw(ctx context.Context) (err error) {
	if len(n.Publish) > 0 && !n.IsRootless {
		err = n.ports().Remove()
	}
	if n.Bridge == "" {
		return err
	}
	return errors.Join(err, admission.Link{Name: n.Bridge}.Withdraw(ctx))
}

// A Lack is what the node has lost of one namespace's rules.
type Lack struct {
	Key   state.Key
	Parts []datapath.Part
	// Err says why they have not been restored.
	Err error
}

// Lacks returns what [Restore] would put back, and changes nothing.
func Lacks(ctx context.Context, namespaces []*Namespace) (lacks []Lack) {
	for _, n := range namespaces {
		lack := Lack{Key: n.Key()}
		for _, difference := range n.compareNode(ctx) {
			lack.Parts = append(lack.Parts, difference.Part)
		}
		if lack.Parts != nil {
			lack.Parts = slices.Compact(lack.Parts)
			lacks = append(lacks, lack)
		}
	}
	return lacks
}

// Restore puts back the node's rules for every namespace, and returns what it has found missing.
func Restore(ctx context.Context, dir state.Dir) (lacks []Lack) {
	all, err := lock(runsIn(dir), unix.LOCK_EX)
	if err != nil {
		return nil // There has never been a namespace.
	}
	defer all.Close()
	for _, n := range Attached(dir) {
		parts, err := datapath.Apply(n.compareNode(ctx))
		// That plugin changes only what it misses, and has no way to say so.
		err = errors.Join(err, n.addAgain(ctx, "firewall"))
		if err != nil {
			err = fmt.Errorf("%s: %w", n.Name, err)
		}
		if parts != nil || err != nil {
			lacks = append(lacks, Lack{n.Key(), parts, err})
		}
	}
	return lacks
}

// Attached returns root's namespaces whose ADD has finished. It locks none of them, since a run holds its own.
func Attached(dir state.Dir) (attached []*Namespace) {
	for _, n := range loadAll(dir) {
		c, err := n.attachment(nil)
		if err == nil && c.wasAdded() && (n.Lasting || n.OwnsProcesses) && !n.IsRootless {
			attached = append(attached, n)
		}
	}
	return attached
}
