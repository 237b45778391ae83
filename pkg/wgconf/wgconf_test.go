package wgconf_test

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// Alice's pair and Bob's public key are the test vectors of RFC 7748, section 6.1.
const (
	private   = "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo="
	public    = "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo="
	peer      = "3p7bfXt9wbTTW2HC7OQ1Nz+DQ8hbeGdNrfx+FG+IK08="
	preshared = "cHJlc2hhcmVkIGtleSBvZiB0aGlydHktdHdvIGJ5dGU="

	ofInterface = `[Interface]
PrivateKey = ` + private + `
Address = 10.77.0.2/24, fd77::2/128
DNS = 10.77.0.1, corp.example
MTU = 1380
ListenPort = 51000
`
	ofPeer = `[Peer]
PublicKey = ` + peer + `
PresharedKey = ` + preshared + `
AllowedIPs = 0.0.0.0/0, fd00::/8
Endpoint = gw.example.net:51820
PersistentKeepalive = 25
`
	clean = ofInterface + ofPeer
)

func with(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want := &wgconf.Config{
		PrivateKey: secret.NewValue(private), PublicKey: public,
		Addresses: []netip.Prefix{netip.MustParsePrefix("10.77.0.2/24"), netip.MustParsePrefix("fd77::2/128")},
		DNS:       []netip.Addr{netip.MustParseAddr("10.77.0.1")}, Search: []string{"corp.example"}, MTU: 1380, ListenPort: 51000,
		Peers: []wgconf.Peer{{
			PublicKey: peer, PresharedKey: secret.NewValue(preshared), PersistentKeepalive: 25,
			AllowedIPs: []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("fd00::/8")},
			Endpoint:   wgconf.Endpoint{Host: "gw.example.net", Port: 51820},
		}},
	}
	utf16 := func(order unicode.Endianness) string {
		text, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(with("\n", "\r\n"))
		require.NoError(t, err)
		return text
	}
	for name, text := range map[string]string{
		"clean":                  clean,
		"Notepad":                "\ufeff" + with("\n", "\r\n"),
		"PowerShell":             utf16(unicode.LittleEndian),
		"UTF-16, big end first":  utf16(unicode.BigEndian),
		"carriage returns alone": with("\n", "\r"),
		"no final newline":       strings.TrimSpace(clean),
		"Latin-1 in a comment":   "# Z\xfcrich\n" + clean,
		"comments everywhere":    with("\n", " # a = b\n\n#[Peer]\n"),
		"tight":                  with(" = ", "=", ", ", ","),
		"loose":                  with(" = ", "\t=  ", "\n", " \n\t", "[Peer]", "[ Peer ]", "/24", " / 24", "PrivateKey", "Private Key"),
		"pasted from a page":     with(" ", "\u00a0"),
		"any case":               with("[Interface]", "[interface]", "[Peer]", "[PEER]", "AllowedIPs", "allowedips", "fd77", "FD77"),
		"lists by spaces":        with(", ", " "),
		"trailing commas":        with("fd00::/8", "fd00::/8,"),
		"lists that add up":      with(", fd77", "\nAddress = fd77", ", corp", "\nDNS =\nDNS = corp", ", fd00", "\nAllowedIPs = fd00"),
		"the last value wins":    with("MTU =", "MTU = 1280\nMTU ="),
		"peer first":             ofPeer + ofInterface,
		"no prefix length":       with("fd77::2/128", "fd77::2"),
		"host bits in a route":   with("fd00::/8", "fd00::1/8"),
	} {
		t.Run(name, func(t *testing.T) {
			got, err := wgconf.Parse([]byte(text))
			require.NoError(t, err)
			assert.Equal(t, want, got)
		})
	}
}

func TestEndpoints(t *testing.T) {
	for text, want := range map[string]string{
		"[2001:db8::1]:1": "[2001:db8::1]:1", "2001:db8::1:2": "[2001:db8::1]:2", "192.0.2.1 : 3": "192.0.2.1:3", "gw:4": "gw:4", "gw.example.:5": "gw.example.:5",
	} {
		got, err := wgconf.Parse([]byte(with("gw.example.net:51820", text)))
		require.NoError(t, err, text)
		assert.Equal(t, want, got.Peers[0].Endpoint.String())
	}
}

func TestIgnoredKeysWarn(t *testing.T) {
	got, err := wgconf.Parse([]byte(with("MTU = 1380", "PostUp = echo s3cret; x=y\nTable = off\nFwMark = off\nSaveConfig = true", "= 25", "= off")))
	require.NoError(t, err)
	require.Len(t, got.Warnings, 4)
	assert.Regexp(t, `^line 5: PostUp: .*bypass`, got.Warnings[0].Error())
	assert.NotContains(t, fmt.Sprint(got.Warnings), "s3cret")
	assert.Zero(t, got.Peers[0].PersistentKeepalive)
}

func TestWhatMeansNothingHereIsAWarning(t *testing.T) {
	for want, text := range map[string]string{
		"line 4: ExcludedApplications: is ignored":               string(readFile(t, "android.conf")),
		"line 5: MTU: is empty":                                  with("1380", ""),
		"line 9: PresharedKey: is empty":                         with(preshared, ""),
		"line 13: this section is for another client":            clean + "[Socks5]\nBindAddress = 127.0.0.1:1080\nPassword = s3cret\n",
		"line 4: DNS: item 1 is on one of another":               with("10.77.0.1,", "fe80::1%br0,"),
		"line 13 lists 0.0.0.0/0 too, so this peer gets nothing": manyPeers(1) + "AllowedIPs = 0.0.0.0/0, fd00::/8\n",
		"line 13 lists fd00::/8 too, so this peer does not get":  manyPeers(1) + "AllowedIPs = fd00::/8\n",
	} {
		got, err := wgconf.Parse([]byte(text))
		require.NoError(t, err, want)
		require.Len(t, got.Warnings, 1, want)
		assert.Contains(t, got.Warnings[0].Error(), want)
	}
}

func TestForeignFormatsAreNamed(t *testing.T) {
	var zipped, gzipped, tarred bytes.Buffer
	zipper, gzipper, tarrer := zip.NewWriter(&zipped), gzip.NewWriter(&gzipped), tar.NewWriter(&tarred)
	files := fstest.MapFS{"a.conf": {Data: []byte(clean)}}
	require.NoError(t, errors.Join(zipper.AddFS(files), zipper.Close(), tarrer.AddFS(files), tarrer.Close(), gzipper.Close()))
	for text, want := range map[string]string{
		zipped.String(): "an archive", gzipped.String(): "an archive", tarred.String(): "an archive",
		"\x89PNG\r\n\x1a\n\x00":                                                              "QR code",
		with("MTU = 1380", "Jc = 4\nJmin = 40\nS1 = 0\nH1 = 1"):                              "AmneziaWG",
		"[connection]\nid=vpn\ntype=wireguard\n\n[wireguard]\nprivate-key=" + private + "\n": "NetworkManager",
		"[NetDev]\nName=wg0\nKind=wireguard\n[WireGuard]\nPrivateKey=" + private + "\n":      ".netdev",
		"client\r\ndev tun\r\nremote gw.example.net 1194\r\n":                                "OpenVPN",
		"config interface 'wg0'\n\toption private_key '" + private + "'\n":                   "OpenWrt",
		"/interface wireguard\nadd name=wg0\n":                                               "RouterOS",
		"interface: wg0\n  public key: " + public + "\n":                                     "wg show",
		"<!DOCTYPE html>\n<p>Log in":                                                         "web page",
		`{\rtf1\ansi ` + clean:                                                               "rich text",
		`{"private_key": "` + private + `"}`:                                                 "JSON",
		base64.StdEncoding.EncodeToString([]byte(clean)):                                     "base64",
	} {
		_, err := wgconf.Parse([]byte(text))
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "\n", "more than one error")
		assert.NotContains(t, err.Error(), private[:12])
	}
}

func manyPeers(n int) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, "[Peer]\nPublicKey = %s\n", base64.StdEncoding.EncodeToString(fmt.Appendf(nil, "%032d", i)))
	}
	return clean + text.String()
}

func TestErrorsGiveTheLineAndNoValue(t *testing.T) {
	tests := []struct{ name, text, want string }{
		{"short key", with(private, private[:20]+private[21:]), "line 2: PrivateKey: must be 44 characters"},
		{"quoted endpoint", clean + "Endpoint = \"gw.example.net:51820\"\n", "Endpoint: has quotes"},
		{"quoted list", clean + "AllowedIPs = '10.0.0.0/8', “::/0”\n", "AllowedIPs: has quotes"},
		{"quoted key", with(private, `"`+private+`"`), "without quotes"},
		{"key on the next line", with(private, "\n"+private), "line 3: unknown key"},
		{"key without its =", with("PrivateKey = "+private, private[:43]), "line 2: expected Key = value"},
		{"key as an address", with("10.77.0.2/24", private), "line 3: Address: item 1"},
		{"key as a search domain", with("corp.example", private), "line 4: DNS: item 2"},
		{"key as an endpoint", with("gw.example.net", private), "line 11: Endpoint"},
		{"key as a section", "[" + private + "]\n" + clean, "line 1: unknown section"},
		{"zero key", with(private, strings.Repeat("A", 43)+"="), "all zeros"},
		{"mistyped DNS address", with("10.77.0.1,", "10.77.0.300,"), "line 4: DNS: item 1"},
		{"typo", with("AllowedIPs", "AllowedIP"), "line 10: unknown key: did you mean AllowedIPs?"},
		{"wrong section", clean + "MTU = 1400", "line 13: MTU: belongs under [Interface]"},
		{"no section", with("[Interface]\n", ""), "line 1: PrivateKey: belongs under [Interface]"},
		{"semicolon", "; note\n" + clean, "line 1: ';' does not start a comment"},
		{"no port", with(":51820", ""), "line 11: Endpoint: must end in a port"},
		{"mapped address", with("0.0.0.0/0", "::ffff:0.0.0.0/96"), "line 10: AllowedIPs: item 1"},
		{"empty", "", "PrivateKey: is missing"},
		{"no address", with("Address", "#"), "Address: is missing"},
		{"no peer", ofInterface, "there is no [Peer]"},
		{"no routes", with("AllowedIPs", "#"), "line 7: AllowedIPs: no peer has any"},
		{"peer without a key", with("PublicKey", "#"), "line 7: PublicKey: is missing"},
		{"own key as the peer's", with(peer, public), "this file's own"},
		{"peer twice", clean + ofPeer, "line 13: PublicKey: repeats the [Peer] of line 7"},
		{"binary", "\x7fELF\x00" + clean, "not a text file"},
		{"misspelt section", with("[Peer]", "[Pear]"), "line 7: unknown section"},
		{"numbered section", clean + "[Peer2]\n", "line 13: unknown section"},
		{"peer in another section", clean + "[Server]\nAllowedIPs = 10.0.0.0/8\n", "line 14: AllowedIPs: belongs under [Peer]"},
		{"another client's exceptions", clean + "DisallowedIPs = 10.0.0.0/8\n", "bypass"},
		{"empty endpoint", with("gw.example.net:51820", ""), "line 11: Endpoint"},
		{"cut off at an optional key", clean + "PresharedKey =", "line 13: PresharedKey"},
		{"too large", clean + strings.Repeat("#", wgconf.MaxSize), "the limit is 1048576"},
		{"too many peers", manyPeers(wgconf.MaxPeers), "the limit is 1024 peers"},
		{"too many routes", clean + "AllowedIPs = " + strings.Repeat("::1,", wgconf.MaxAllowedIPs), "line 13: AllowedIPs: the limit is 32768"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, err := wgconf.Parse([]byte(tt.text))
			require.ErrorContains(t, err, tt.want)
			require.ErrorAs(t, err, new(wgconf.Problem))
			assert.NotContains(t, err.Error(), private[:12])
		})
	}
	_, err := wgconf.Parse([]byte(manyPeers(wgconf.MaxPeers - 1)))
	require.NoError(t, err, "at the limit")
}

func TestConfigHidesItsKeys(t *testing.T) {
	config, err := wgconf.Parse([]byte(clean))
	require.NoError(t, err)
	data, err := json.Marshal(config)
	require.NoError(t, err)
	text := fmt.Sprintf("%v %+v %#v %s", config, config, config, data)
	assert.NotContains(t, text, private)
	assert.NotContains(t, text, preshared)
}

func format(c *wgconf.Config) string {
	list := func(items any) string { return strings.Trim(fmt.Sprint(items), "[]") }
	text := fmt.Sprintf("[Interface]\nPrivateKey=%s\nAddress=%s\nDNS=%s %s\nListenPort=%d\n",
		c.PrivateKey.Reveal(), list(c.Addresses), list(c.DNS), list(c.Search), c.ListenPort)
	optional := func(key, value string) {
		if value != "" && value != "0" {
			text += key + "=" + value + "\n"
		}
	}
	optional("MTU", fmt.Sprint(c.MTU))
	for _, p := range c.Peers {
		text += fmt.Sprintf("[Peer]\nPublicKey=%s\nAllowedIPs=%s\nPersistentKeepalive=%d\n", p.PublicKey, list(p.AllowedIPs), p.PersistentKeepalive)
		optional("PresharedKey", p.PresharedKey.Reveal())
		optional("Endpoint", p.Endpoint.String())
	}
	return text
}

func readFile(t *testing.T, name string) []byte {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	require.NoError(t, err)
	return data
}

func TestFileThatIsCutOff(t *testing.T) {
	cut := readFile(t, "cut-off.conf")
	for _, text := range []string{string(cut), strings.Replace(string(cut), "= 0.0.0.0", "= 10.0.0.0/8, ::\n", 1)} {
		_, err := wgconf.Parse([]byte(text))
		require.ErrorContains(t, err, "has no prefix length")
	}
	for ending, want := range map[string][]any{"/0": {true, "AllowedIPs"}, "/32\r\n": {false, ""}, "/0\n# and": {true, ""}} {
		_, err := wgconf.Parse([]byte(string(cut) + ending))
		require.NoError(t, err)
		field, unfinished := wgconf.Unfinished([]byte(string(cut) + ending))
		assert.Equal(t, want, []any{unfinished, field})
	}
}

func FuzzParse(f *testing.F) {
	f.Add(clean)
	f.Add(manyPeers(2))
	f.Add(with("1380", "") + "Name = a\n[Socks5]\nBindAddress = :1\n")
	f.Add("\ufeff" + with("\n", "\r\n", "gw.example.net", "[::1]", "MTU", "PostUp"))
	f.Fuzz(func(t *testing.T, text string) {
		config, err := wgconf.Parse([]byte(text))
		if err != nil {
			require.NotContains(t, err.Error(), private[:12])
			return
		}
		again, err := wgconf.Parse([]byte(format(config)))
		require.NoError(t, err)
		config.Warnings = nil
		require.Equal(t, config, again)
	})
}

func ExampleParse() {
	config, err := wgconf.Parse([]byte(`[Interface]
PrivateKey = dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=
Address = 10.77.0.2

[Peer]
PublicKey = 3p7bfXt9wbTTW2HC7OQ1Nz+DQ8hbeGdNrfx+FG+IK08=
AllowedIPs = 0.0.0.0/0, ::/0
Endpoint = gw.example.net:51820
`))
	fmt.Println(config.PrivateKey, config.Addresses, config.Peers[0].Endpoint, err)

	_, err = wgconf.Parse([]byte("[Interface]\nAddresses = 10.77.0.2"))
	fmt.Println(err)
	// Output:
	// [REDACTED] [10.77.0.2/32] gw.example.net:51820 <nil>
	// line 2: unknown key: did you mean Address?
}
