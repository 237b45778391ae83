package webhook

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// confine refuses containers that could remove the kill switch, unless the operator allows them, and drops NET_RAW.
func (a *Admitter) confine(containers []*corev1.Container) (warnings []string, err error) {
	for _, c := range containers {
		if c.SecurityContext == nil {
			c.SecurityContext = new(corev1.SecurityContext)
		}
		if c.SecurityContext.Capabilities == nil {
			c.SecurityContext.Capabilities = new(corev1.Capabilities)
		}
		capabilities := c.SecurityContext.Capabilities
		dropNetRaw(capabilities)
		switch power := netAdminPower(c.SecurityContext); {
		case power != "" && !a.allowsNetAdmin(c.Name):
			err = errors.Join(err, fmt.Errorf("container %q %s, so it could remove the kill switch and read the tunnel's key: "+
				"take that away, or have the operator add the container's name to allowNetAdmin in keybridge's chart", c.Name, power))
		case power == "" && includes(capabilities.Add, "NET_RAW"):
			warnings = append(warnings, fmt.Sprintf("container %q adds NET_RAW, with which a program can send around the tunnel", c.Name))
		}
	}
	return warnings, err
}

// netAdminPower says how a container gets NET_ADMIN, and is empty for one that does not.
func netAdminPower(security *corev1.SecurityContext) string {
	switch {
	case security.Privileged != nil && *security.Privileged:
		return "is privileged"
	case includes(security.Capabilities.Add, "NET_ADMIN"):
		return "adds NET_ADMIN"
	case includes(security.Capabilities.Add, "ALL"):
		return "adds ALL capabilities"
	}
	return ""
}

func (a *Admitter) allowsNetAdmin(container string) bool {
	return slices.ContainsFunc(a.AllowNetAdmin, func(pattern string) bool {
		matches, _ := path.Match(strings.TrimSpace(pattern), container) // A malformed pattern allows nothing.
		return matches
	})
}

// dropNetRaw takes away the NET_RAW that runtimes grant by default. One that the pod's author has added stays.
func dropNetRaw(capabilities *corev1.Capabilities) {
	isDropped := slices.Contains(capabilities.Drop, "ALL") || slices.Contains(capabilities.Drop, "NET_RAW")
	if !isDropped && !includes(capabilities.Add, "NET_RAW") {
		capabilities.Drop = append(capabilities.Drop, "NET_RAW")
	}
}

// includes reports whether capabilities has the wanted one, in any spelling that a runtime takes.
func includes(capabilities []corev1.Capability, wanted string) bool {
	return slices.ContainsFunc(capabilities, func(c corev1.Capability) bool {
		return strings.TrimPrefix(strings.ToUpper(string(c)), "CAP_") == wanted
	})
}
