package delegate

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"
)

// Upgrade converts a result of any version to the current one.
func Upgrade(result types.Result) (upgraded *current.Result, err error) {
	// The CNI library's converters dereference a null in a result's lists.
	defer func() {
		if recover() != nil {
			upgraded, err = nil, errNull
		}
	}()
	upgraded, err = current.NewResultFromResult(result)
	if err == nil && (slices.Contains(upgraded.Interfaces, nil) || slices.Contains(upgraded.IPs, nil) ||
		slices.Contains(upgraded.Routes, nil)) {
		return nil, errNull
	}
	return upgraded, err
}

var errNull = errors.New("one of its lists holds a null")

// Merge returns a new result with the content of each that is not nil.
func Merge(results ...*current.Result) *current.Result {
	merged := &current.Result{CNIVersion: current.ImplementedSpecVersion}
	for _, result := range results {
		if result == nil {
			continue
		}
		for _, ip := range result.IPs {
			ip = ip.Copy()
			if ip.Interface != nil && *ip.Interface >= 0 {
				*ip.Interface += len(merged.Interfaces)
			}
			merged.IPs = append(merged.IPs, ip)
		}
		for _, link := range result.Interfaces {
			merged.Interfaces = append(merged.Interfaces, link.Copy())
		}
		merged.Routes = append(merged.Routes, result.Routes...)
		if !result.DNS.IsEmpty() {
			merged.DNS = result.DNS
		}
	}
	return merged
}

// WithoutLoopback returns a result, which may be nil, less what the loopback plugin has put in. Later
// plugins take every address for the workload's own: firewall would give all workloads one rule for
// 127.0.0.1, which the first DEL removes.
func WithoutLoopback(result *current.Result) *current.Result {
	result = Merge(result)
	result.IPs = slices.DeleteFunc(result.IPs, func(ip *current.IPConfig) bool { return ip.Address.IP.IsLoopback() })
	if len(result.IPs) == 0 {
		result.Interfaces = slices.DeleteFunc(result.Interfaces, func(link *current.Interface) bool { return link.Name == "lo" })
	}
	return result
}

// ForCheck returns the delegate's own result as its CHECK should see it. The chain's result
// will not do, since bridge wants every address in it on its interface.
func ForCheck(own, chain *current.Result) *current.Result {
	result := Merge(own)
	for _, link := range result.Interfaces {
		if link.Sandbox == "" {
			// A bridge without an address takes the MAC of its lowest port, which comes and goes.
			link.Mac = ""
			continue
		}
		// A later plugin, such as tuning, may have changed the workload's.
		for _, final := range Merge(chain).Interfaces {
			if final.Name == link.Name && final.Sandbox == link.Sandbox {
				link.Mac = final.Mac
			}
		}
	}
	return result
}

// Addresses returns the workload's addresses in a result, which may be nil, with their prefix lengths.
func Addresses(result *current.Result) (addresses []netip.Prefix) {
	if result == nil {
		return nil
	}
	for _, ip := range result.IPs {
		if i := ip.Interface; i != nil && *i >= 0 && *i < len(result.Interfaces) {
			if link := result.Interfaces[*i]; link.Sandbox == "" || link.Name == "lo" {
				continue
			}
		}
		if prefix, ok := netipx.FromStdIPNet(&ip.Address); ok {
			addresses = append(addresses, prefix)
		}
	}
	return addresses
}
