package runner

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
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
	table := firewall.Ports{Name: n.Name, Bridge: n.Bridge}
	for _, port := range n.Publish {
		if port.isPrivate() {
			table.Private = append(table.Private, firewall.PrivatePort{Protocol: port.Protocol, Number: port.HostPort})
		}
	}
	if n.Bridge == "" {
		return table
	}
	address := n.Subnet.Addr().Next().Next() // The bridge has the first.
	for _, port := range n.Publish {
		if from := port.onNode(); from.Addr().Is4() {
			table.Ports = append(table.Ports, firewall.Port{
				Protocol: port.Protocol, From: from, To: netip.AddrPortFrom(address, port.ContainerPort),
			})
		}
	}
	return table
}

func (n *Namespace) compareAdmission(ctx context.Context) []datapath.Difference {
	if n.Bridge == "" {
		return nil
	}
	return admission.Compare(ctx, n.Bridge)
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

// addAgain repeats the ADD of a plugin that an operator's network chains.
func (n *Namespace) addAgain(ctx context.Context, plugin string) error {
	if n.Bridge != "" {
		return nil
	}
	c, err := n.attachment(nil)
	if err != nil {
		return err
	}
	return c.addAgain(ctx, plugin)
}

// withdraw comes after DEL, from when on [Restore] passes the namespace over.
func (n *Namespace) withdraw(ctx context.Context) (err error) {
	if len(n.Publish) > 0 && !n.IsRootless {
		err = n.ports().Remove()
	}
	if n.Bridge == "" {
		return err
	}
	return errors.Join(err, admission.Withdraw(ctx, n.Bridge))
}

// A Lack is what the node has lost of one namespace's rules.
type Lack struct {
	Key   state.Key
	Parts []datapath.Part
	// Err says why they have not been restored.
	Err error
}

// Lacks changes nothing.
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
	folders, _ := filepath.Glob(filepath.Join(runsIn(dir), "*"))
	for _, folder := range folders {
		n := &Namespace{Name: filepath.Base(folder), folder: folder}
		n.plan, _ = readPlan(folder) // Collect reports one that is damaged.
		c, err := n.attachment(nil)
		if err == nil && c.wasAdded() && (n.Lasting || n.OwnsProcesses) && !n.IsRootless {
			attached = append(attached, n)
		}
	}
	return attached
}
