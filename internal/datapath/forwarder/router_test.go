package forwarder

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"testing"

	"github.com/miekg/dns"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/spec"
)

func TestZoneOf(t *testing.T) {
	resolver := func(text string) []netip.AddrPort { return []netip.AddrPort{netip.MustParseAddrPort(text)} }
	r := &router{zones: map[string][]netip.AddrPort{
		"cluster.local.": resolver("10.0.0.1:53"), "corp.cluster.local.": resolver("10.0.0.2:53"),
		spec.DockerZone.Domain: {spec.DockerZone.Resolver},
	}}
	for name, want := range map[string]string{
		"cluster.local.":         "[10.0.0.1:53]",
		"Web.CLUSTER.local.":     "[10.0.0.1:53]",
		"a.corp.cluster.local.":  "[10.0.0.2:53]",
		"xcluster.local.":        "[]",
		`web\.cluster.local.`:    "[]",
		"cluster.local.example.": "[]",
		".":                      "[]",
		spec.DockerZone.Domain:   "[]",
	} {
		assert.Equal(t, want, fmt.Sprint(r.zoneOf(name)), name)
	}
}

func TestOnlyTheQuestionIsPassedOn(t *testing.T) {
	query := new(dns.Msg).SetQuestion("web.cluster.local.", dns.TypeA)
	query.Answer = []dns.RR{&dns.TXT{Hdr: dns.RR_Header{Name: "smuggled.example."}}}
	query.SetEdns0(65000, true)
	query.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_LOCAL{Code: 65001, Data: []byte("smuggled")}}

	out := bare(query)
	data, err := out.Pack()
	require.NoError(t, err)
	assert.NotContains(t, string(data), "smuggled")
	assert.Equal(t, query.Question, out.Question)
	assert.True(t, out.IsEdns0().Do())
	assert.EqualValues(t, udpSize, out.IsEdns0().UDPSize())
}

func TestWhatIsNoPlainQuery(t *testing.T) {
	const silence = -1
	for name, tt := range map[string]struct {
		change func(*dns.Msg)
		code   int
	}{
		"a reply":       {func(m *dns.Msg) { m.Response = true }, silence},
		"no question":   {func(m *dns.Msg) { m.Question = nil }, dns.RcodeFormatError},
		"two questions": {func(m *dns.Msg) { m.Question = append(m.Question, m.Question...) }, dns.RcodeFormatError},
		"an update":     {func(m *dns.Msg) { m.Opcode = dns.OpcodeUpdate }, dns.RcodeNotImplemented},
		"a transfer":    {func(m *dns.Msg) { m.Question[0].Qtype = dns.TypeAXFR }, dns.RcodeNotImplemented},
	} {
		query := new(dns.Msg).SetQuestion("example.net.", dns.TypeA)
		tt.change(query)
		data, err := query.Pack()
		require.NoError(t, err)
		data = new(router).answer(data, netip.Addr{}, false)
		if tt.code == silence {
			assert.Nil(t, data, name)
			continue
		}
		var reply dns.Msg
		require.NoError(t, reply.Unpack(data), name)
		assert.Equal(t, tt.code, reply.Rcode, name)
		assert.Equal(t, query.Id, reply.Id, name)
	}
}

func TestWhichReplyAnswers(t *testing.T) {
	for name, tt := range map[string]struct {
		change func(*dns.Msg)
		want   bool
	}{
		"in other letters":             {func(m *dns.Msg) { m.Question[0].Name = "EXAMPLE.net." }, true},
		"a refusal without a question": {func(m *dns.Msg) { m.Question, m.Rcode = nil, dns.RcodeRefused }, true},
		"a success without one":        {func(m *dns.Msg) { m.Question = nil }, false},
		"another id":                   {func(m *dns.Msg) { m.Id++ }, false},
		"another name":                 {func(m *dns.Msg) { m.Question[0].Name = "example.org." }, false},
		"another type":                 {func(m *dns.Msg) { m.Question[0].Qtype = dns.TypeAAAA }, false},
		"a query":                      {func(m *dns.Msg) { m.Response = false }, false},
	} {
		query := new(dns.Msg).SetQuestion("example.net.", dns.TypeA)
		reply := new(dns.Msg).SetReply(query)
		tt.change(reply)
		assert.Equal(t, tt.want, answers(reply, query), name)
	}
}

func TestTableIsNeverReadHalfWritten(t *testing.T) {
	file, err := os.Create(filepath.Join(t.TempDir(), tableFile))
	require.NoError(t, err)
	defer file.Close()
	reader := tableReader{file: file}
	assert.Nil(t, reader.read().names)

	long := spec.Name{Domain: "a-long-name.example.", Addresses: []netip.Addr{netip.MustParseAddr("198.18.0.1")}}
	require.NoError(t, Table{Names: []spec.Name{long}, KeepsResolver: true}.writeTo(file))
	assert.True(t, reader.read().keepsResolver)
	require.NoError(t, Table{Names: []spec.Name{{Domain: "b.example."}}}.writeTo(file))
	_, err = file.WriteAt([]byte("c"), headerSize+int64(len(`[{"domain":"`))) // The next writer has come so far.
	require.NoError(t, err)
	assert.Equal(t, map[string][]netip.Addr{long.Domain: long.Addresses}, reader.read().names.addresses)

	require.NoError(t, Table{Names: []spec.Name{{Domain: "c.example."}}}.writeTo(file))
	assert.Equal(t, map[string][]netip.Addr{"c.example.": nil}, reader.read().names.addresses)
}
