// Keybridge-runc is an OCI runtime for Docker and podman that puts a container behind a keybridge tunnel.
package main

import (
	"fmt"
	"os"
	"slices"

	"github.com/containernetworking/plugins/pkg/utils/buildversion"

	"github.com/keybridge-cni/keybridge/internal/runner/oci"
)

const help = `keybridge-runc %s is an OCI runtime that puts a container behind a keybridge tunnel.
An engine calls it in the place of runc, to which it passes every call.

Run sudo keybridgectl setup once. Then a container needs only its annotation:
  docker run --annotation keybridge/secret=vpn IMAGE
  podman run --annotation keybridge/secret=vpn IMAGE

The policy, if there is one, is %s.
`

func main() {
	if len(os.Args) == 1 || len(os.Args) == 2 && slices.Contains([]string{"-h", "--help", "help"}, os.Args[1]) {
		fmt.Printf(help, buildversion.BuildVersion, oci.PolicyFile)
		return
	}
	os.Exit(oci.Main(os.Args[1:]))
}
