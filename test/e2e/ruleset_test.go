//go:build e2e

package e2e

import (
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

var update = flag.Bool("update", false, "write the golden files anew")

// TestKillSwitchAsNftShowsIt keeps the rules where a reviewer can read them.
func TestKillSwitchAsNftShowsIt(t *testing.T) {
	for name, tt := range map[string]struct {
		allowedIPs, extra string
		args              []string
	}{
		"full":  {lab.FullTunnel, "DNS = " + lab.Gateway4 + ", " + lab.Gateway6, []string{vpn}},
		"zones": {lab.FullTunnel, "DNS = " + lab.Gateway4, []string{vpn, "KEYBRIDGE_ZONES=consul@10.88.0.1:8600", "KEYBRIDGE_STATUS=9763"}},
		"split": {lab.SplitTunnel, "", []string{vpn, "KEYBRIDGE_INBOUND=80/tcp,6000-6010/udp"}},
	} {
		l := lab.New(t)
		l.Secret("vpn", func(c *lab.Client) { c.AllowedIPs, c.Extra = tt.allowedIPs, tt.extra })
		w := l.Network(JSON{"allow": JSON{"secret": true, "inbound": true, "zones": true, "status": true}}).Attach(tt.args...)
		// The digest that ends each comment would only bury a change.
		listed := regexp.MustCompile(` #\w+"`).ReplaceAllString(run(t, w.Host, "nft", "--stateless", "list", "ruleset"), `"`)
		// A keepalive may have left its timestamps by now.
		listed = regexp.MustCompile(`(\t\ttimeout \w+\n)\t\telements = \{[^}]*\}\n`).ReplaceAllString(listed, "$1")
		// The tunnel's link and the delegate's are made side by side, so either can have the lower index.
		listed = regexp.MustCompile(`link-\d+`).ReplaceAllString(listed, "link-2")
		path := filepath.Join(lab.Root, "internal", "datapath", "firewall", "testdata", name+".nft")
		if *update {
			require.NoError(t, os.WriteFile(path, []byte(listed), 0o644))
		}
		golden, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, string(golden), listed, "if the change is meant, run this test with -update")
	}
}
