package install

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/settings"
)

const (
	networkingAPI = "/apis/networking.k8s.io/v1"
	// Every node asks, and a cluster rarely gets a new range.
	rangesInterval = 5 * time.Minute
	rangesRetry    = 5 * time.Second
)

var (
	// ErrNoRanges is for a cluster whose Services' ranges are neither given nor found.
	ErrNoRanges = errors.New("tunnelled pods reach no Service, because the cluster has no ServiceCIDR API (Kubernetes 1.33 has it): " +
		"set the chart's clusterCIDRs, or CLUSTER_CIDRS in the ConfigMap, to the API server's --service-cluster-ip-range")
	// ErrNoResolver is for a cluster whose resolver is neither given nor found.
	ErrNoResolver = errors.New("tunnelled pods cannot resolve the cluster's names, because the installer's resolv.conf " +
		"does not name the cluster's resolver and domain: " +
		"set the chart's clusterDNS, or CLUSTER_DNS in the ConfigMap, as cluster.local@10.96.0.10")
)

// discovery is what the installer has learnt about the cluster.
type discovery struct {
	ranges    []string
	hasAnswer bool
	// err is set until the API server has answered once.
	err   error
	askAt time.Time
	// These keep a warning from being logged in every round.
	noRanges, noResolver fault.Last
}

// findRanges returns the Services' ranges. While the API server fails, its last answer counts.
func (i *Installer) findRanges(ctx context.Context) ([]string, error) {
	found := &i.discovery
	if time.Now().Before(found.askAt) {
		return found.ranges, found.err
	}
	ranges, err := i.listServiceCIDRs(ctx)
	if err != nil {
		found.askAt = time.Now().Add(rangesRetry)
		if !found.hasAnswer {
			found.err = fmt.Errorf("cannot read the Services' ranges: %w", err)
		}
		return found.ranges, found.err
	}
	found.ranges, found.hasAnswer, found.err = ranges, true, nil
	found.askAt = time.Now().Add(rangesInterval)
	if len(ranges) == 0 && found.noRanges.IsNew(ErrNoRanges) {
		i.Log.Warn(ErrNoRanges.Error())
	}
	return ranges, nil
}

// listServiceCIDRs returns none for a cluster without that API.
func (i *Installer) listServiceCIDRs(ctx context.Context) ([]string, error) {
	type resource struct{ Name string }
	var group struct{ Resources []resource }
	if err := i.Send(ctx, http.MethodGet, networkingAPI, nil, &group); err != nil {
		return nil, err
	}
	if !slices.Contains(group.Resources, resource{"servicecidrs"}) {
		return nil, nil
	}
	var list struct {
		Items []struct{ Spec struct{ CIDRs []string } }
	}
	if err := i.Send(ctx, http.MethodGet, networkingAPI+"/servicecidrs", nil, &list); err != nil {
		return nil, err
	}
	var ranges []string
	for _, item := range list.Items {
		ranges = append(ranges, item.Spec.CIDRs...)
	}
	slices.Sort(ranges)
	return slices.Compact(ranges), nil
}

// findZones returns the cluster's domain with its resolvers, which the kubelet has written for this pod.
func (i *Installer) findZones() ([]string, error) {
	var zones []string
	if resolvConf, err := dns.ClientConfigFromFile("/etc/resolv.conf"); err == nil {
		zones = clusterZones(resolvConf)
	}
	if len(zones) == 0 && i.discovery.noResolver.IsNew(ErrNoResolver) {
		i.Log.Warn(ErrNoResolver.Error())
	}
	return zones, nil
}

// clusterZones reads the search list that a kubelet writes: NAMESPACE.svc.DOMAIN, svc.DOMAIN, DOMAIN, and then the node's own.
// Any other list is the node's, and its resolver must not get a way around the tunnel.
func clusterZones(resolvConf *dns.ClientConfig) (zones []string) {
	search := resolvConf.Search
	if len(search) < 3 {
		return nil
	}
	_, services, _ := strings.Cut(search[0], ".")
	domain := search[2]
	if search[1] != services || services != "svc."+domain {
		return nil
	}
	for _, server := range resolvConf.Servers {
		zone := domain + "@" + server
		if settings.CheckArg("KEYBRIDGE_ZONES", zone) == nil {
			zones = append(zones, zone)
		}
	}
	return zones
}
