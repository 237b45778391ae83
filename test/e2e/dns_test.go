//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// coreDNS answers every A query with one address, and returns a way to read its log.
func coreDNS(t *testing.T, l *lab.Lab, h *lab.Host, at, answer string) (log func() string) {
	t.Helper()
	path := l.WriteFile("servers/"+at+".log", "")
	output, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	defer output.Close()
	cmd := command(t, "coredns", "-conf", l.WriteFile("servers/"+at+".Corefile", fmt.Sprintf(`.:53 {
  bind %s
  log
  template IN A {
    match ^[a-z]+[.]((default[.]svc[.])?cluster[.]local|example[.]net)[.]$
    answer "{{ .Name }} 5 IN A %s"
    fallthrough
  }
  template ANY ANY {
    rcode NXDOMAIN
  }
}
`, at, answer)))
	cmd.Stdout, cmd.Stderr = output, output
	h.Start(cmd)
	log = func() string { text, _ := os.ReadFile(path); return string(text) }
	l.Eventually("CoreDNS runs", func() bool { return strings.Contains(log(), "CoreDNS-") })
	return log
}

// lookUpAsGo is run by TestMain in the place of the tests.
func lookUpAsGo(name string) {
	addrs, err := (&net.Resolver{PreferGo: true}).LookupNetIP(context.Background(), "ip4", name)
	fmt.Println(addrs, err)
}

func TestZonesWithCoreDNS(t *testing.T) {
	const cluster, provider = "10.96.0.10", "10.77.53.1"
	l := lab.New(t)
	l.Node.Configure("lo", cluster+"/32")
	l.Gateway.Configure("lo", provider+"/32")
	local, far := coreDNS(t, l, l.Node, cluster, "10.96.7.7"), coreDNS(t, l, l.Gateway.Host, provider, lab.Inside4)
	l.Secret("vpn", func(c *lab.Client) { c.Extra = "DNS = " + provider })
	w := l.Network(JSON{"defaults": JSON{"zones": "cluster.local@" + cluster}}).Attach(vpn)
	self, err := os.Executable()
	require.NoError(t, err)

	for _, options := range []string{"ndots:5", "ndots:5 use-vc", "ndots:1 edns0"} {
		conf := l.WriteFile("resolv.conf", "nameserver "+cluster+"\nsearch default.svc.cluster.local cluster.local\noptions "+options+"\n")
		for _, client := range []string{`getent ahostsv4 "$2"`, `LOOK_UP=$2 "$1"`} {
			for name, want := range map[string]string{"database": "10.96.7.7", "public.example.net": lab.Inside4} {
				output := run(t, w.Host, "unshare", "--mount", "sh", "-ec", `mount --bind "$0" /etc/resolv.conf; `+client, conf, self, name)
				assert.Contains(t, output, want, "%s with %s", client, options)
			}
		}
	}
	assert.Contains(t, local(), " database.default.svc.cluster.local. ")
	assert.NotContains(t, local(), " public.example.net. ")
	assert.Contains(t, far(), " public.example.net. ")
	assert.NotContains(t, far(), "cluster.local")
	assert.Zero(t, l.InClear())
}
