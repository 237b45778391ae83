package admission

import (
	"context"
	"fmt"

	"github.com/godbus/dbus/v5"
)

// This file changes only firewalld's runtime configuration, which cannot have a new zone.

const (
	service = "org.fedoraproject.FirewallD1"
	// trustedZone is the one of the standard zones that forwards.
	trustedZone = "trusted"
)

// callZone fails where there is no system bus, or firewalld does not run. It never starts it.
func callZone(ctx context.Context, method string, args ...any) (zone string, err error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	bus, err := dbus.ConnectSystemBus(dbus.WithContext(ctx))
	if err != nil {
		return "", err
	}
	defer bus.Close()
	firewalld := bus.Object(service, "/org/fedoraproject/FirewallD1")
	err = firewalld.CallWithContext(ctx, service+".zone."+method, dbus.FlagNoAutoStart, args...).Store(&zone)
	if err != nil {
		return "", fmt.Errorf("firewalld: %w", err)
	}
	return zone, nil
}
