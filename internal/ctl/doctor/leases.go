package doctor

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/internal/cni/conflist"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// leftLeases finds the addresses that host-local holds for workloads which are no more. It keeps them
// across a reboot, and only a runtime that sends GC has them freed.
func leftLeases(n *conflist.Network) error {
	c := n.Config
	var problems []error
	for _, plugin := range n.Plugins[:n.Index] {
		// That plugin may have workloads from before keybridge was chained, so only a reboot proves anything.
		problems = append(problems, findLeases(n, strictjson.Parse(plugin.Bytes, "").Raw("ipam"), bootTime()))
	}
	if c.Delegate != nil {
		problems = append(problems, findLeases(n, c.Delegate.Call(settings.Values{}, nil).Config["ipam"], time.Now()))
	}
	return errors.Join(problems...)
}

// findLeases reports those from before a time that have no attachment.
func findLeases(n *conflist.Network, config json.RawMessage, before time.Time) error {
	var ipam struct{ Type, DataDir string }
	if json.Unmarshal(config, &ipam) != nil || ipam.Type != "host-local" {
		return nil
	}
	folder := filepath.Join(cmp.Or(ipam.DataDir, "/var/lib/cni/networks"), n.Name)
	entries, _ := os.ReadDir(folder) // There is none before the first ADD.
	var left []string
	for _, entry := range entries {
		info, infoErr := entry.Info()
		owner, readErr := os.ReadFile(filepath.Join(folder, entry.Name()))
		_, err := netip.ParseAddr(entry.Name())
		if err != nil || infoErr != nil || readErr != nil || info.ModTime().After(before) {
			continue
		}
		id, ifName, _ := strings.Cut(strings.TrimSpace(string(owner)), "\r\n")
		_, err = os.Stat(state.Dir(n.Config.StateDir).Path(state.Key{Network: n.Name, ContainerID: id, IfName: ifName}))
		if err != nil {
			left = append(left, entry.Name())
		}
	}
	if len(left) == 0 {
		return nil
	}
	return fmt.Errorf("%d in %s belong to no workload (%.200s): "+
		"delete those files, and set ipam.dataDir to a folder in /run, which a reboot empties",
		len(left), folder, strings.Join(left, ", "))
}

func bootTime() time.Time {
	var info unix.Sysinfo_t
	_ = unix.Sysinfo(&info) // It cannot fail.
	return time.Now().Add(-time.Duration(info.Uptime) * time.Second)
}
