package oci

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// gluetunVariable is compiled where it is used, since the runtime starts for every call on every container.
const gluetunVariable = `(?m)^[\s"'-]*(?:export )?(VPN_(?:SERVICE_PROVIDER|TYPE|PORT_FORWARDING\w*)|` +
	`WIREGUARD_(?:PRIVATE_KEY|PRESHARED_KEY|PUBLIC_KEY|ADDRESSES|ENDPOINT_\w+|MTU)|SERVER_(?:COUNTRIES|CITIES|HOSTNAMES)|` +
	`FIREWALL_(?:OUTBOUND_SUBNETS|VPN_INPUT_PORTS|INPUT_PORTS)|DNS_(?:ADDRESS|KEEP_NAMESERVER)|HEALTH_TARGET_ADDRESS\w*)\s*[=:]`

// CheckGluetunVariables names those in a Compose file, or in a list of variables with one on each line. It repeats no value.
func CheckGluetunVariables(text string) error {
	var names []string
	for _, match := range regexp.MustCompile(gluetunVariable).FindAllStringSubmatch(text, -1) {
		names = append(names, match[1])
	}
	if names == nil {
		return nil
	}
	slices.Sort(names)
	return fmt.Errorf("these variables are gluetun's, and keybridge does not read them: %.300s. "+
		"The manual's page gluetun.md has the counterpart of each", strings.Join(slices.Compact(names), ", "))
}
