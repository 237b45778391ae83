package cniargs_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/pkg/cniargs"
)

func TestParse(t *testing.T) {
	tests := []struct{ name, text, want string }{
		{"empty", "", "[]"},
		{"split at the first =", "IgnoreUnknown=1;NOTE=x=y", "[{IgnoreUnknown 1} {NOTE x=y}]"},
		{"IgnoreUnknown may come last", "FOO=;IgnoreUnknown=True", "[{FOO } {IgnoreUnknown True}]"},
		{"Multus' repeats", "IgnoreUnknown=true;K8S_POD_NAME=a;IgnoreUnknown=1;K8S_POD_NAME=a", "[{IgnoreUnknown true} {K8S_POD_NAME a}]"},
		{"JSON in a value", `IgnoreUnknown=1;CONSUL={"a": [1, 2]}`, `[{IgnoreUnknown 1} {CONSUL {"a": [1, 2]}}]`},
		{"lists", "IP=10.0.0.2/24, fd00::2;KEYBRIDGE_INBOUND=80/tcp,1-9/UDP", "[{IP 10.0.0.2/24, fd00::2} {KEYBRIDGE_INBOUND 80/tcp,1-9/UDP}]"},
		{"placeholder", "KEYBRIDGE_SECRET=vpn-{index}", "[{KEYBRIDGE_SECRET vpn-{index}}]"},
		{"a name that looks like hex", "KEYBRIDGE_SECRET=" + strings.Repeat("ab", 32), "[{KEYBRIDGE_SECRET " + strings.Repeat("ab", 32) + "}]"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			args, err := cniargs.Parse(tt.text)
			require.NoError(t, err)
			assert.Equal(t, tt.want, fmt.Sprint(args))
		})
	}
}

func TestParseRefuses(t *testing.T) {
	const lenient = "IgnoreUnknown=1;"
	tests := []struct{ name, text, want string }{
		{"leading ;", ";MAC=02:00:00:00:00:01", "pair 1: is empty"},
		{"doubled ;", lenient + ";A=s3cret", "pair 2: is empty"},
		{"trailing ;", lenient, "pair 2: is empty"},
		{"no =", lenient + "s3cret", "pair 2: has no '='"},
		{"empty key", lenient + "=s3cret", "pair 2: the key is empty"},
		{"space before a key", lenient + " KEYBRIDGE_SECRET=s3cret", "pair 2 (KEYBRIDGE_SECRET): the key holds white space"},
		{"invisible key prefix", lenient + "\ufeffKEYBRIDGE_SECRET=s3cret", "white space"},
		{"control character in a value", lenient + "A=s3cret\r", "pair 2 (A): holds a control character"},
		{"control character in a key", lenient + "A\x1b[2Js3cret=1", "pair 2: holds a control character"},
		{"empty value", "KEYBRIDGE_SECRET=", "the value is empty"},
		{"two values", lenient + "A=s3cret;A=other", "pair 3 (A): was given before"},
		{"IgnoreUnknown both ways", lenient + "IgnoreUnknown=false", "was given before"},
		{"IgnoreUnknown as a word", "IgnoreUnknown=s3cret", "must be 1, true"},
		{"unknown key", "A=s3cret", "add IgnoreUnknown=1"},
		{"unknown key, explicitly strict", "IgnoreUnknown=0;A=s3cret", "unknown key"},
		{"a bare WireGuard key", "s3cret" + strings.Repeat("A", 37) + "=", "pair 1: unknown key"},
		{"typo", lenient + "KEYBRIDGE_SECERT=s3cret", "did you mean KEYBRIDGE_SECRET?"},
		{"lower case", lenient + "keybridge_secret=s3cret", "did you mean KEYBRIDGE_SECRET?"},
		{"typo in the prefix", lenient + "KEYBRIGDE_SECRET=s3cret", "did you mean KEYBRIDGE_SECRET?"},
		{"a hyphen", lenient + "KEYBRIDGE-SECRET=s3cret", "did you mean KEYBRIDGE_SECRET?"},
		{"the annotation's key", lenient + "keybridge/secret=s3cret", "did you mean KEYBRIDGE_SECRET?"},
		{"a comma between pairs", lenient + "A=b,KEYBRIDGE_SECRET=s3cret", "separate pairs with ';'"},
		{"bypass that has lost a digit", "KEYBRIDGE_BYPASS=198.51.100.9/2", "a digit may be missing"},
		{"path as a name", "KEYBRIDGE_SECRET=a/s3cret", "name must start with"},
		{"unknown placeholder", "KEYBRIDGE_SECRET={s3cret}", "unknown placeholder"},
		{"MTU with a sign", "KEYBRIDGE_MTU=+1400", "whole number"},
		{"small MTU", "KEYBRIDGE_MTU=575", "from 576"},
		{"VLAN 4095", "KEYBRIDGE_VLAN=4095", "to 4094"},
		{"bypass without a length", "KEYBRIDGE_BYPASS=10.0.0.0/8,10.1.1.1", "item 2: must be a CIDR"},
		{"dns", "KEYBRIDGE_DNS=s3cret", "tunnel or keep"},
		{"port without a protocol", "KEYBRIDGE_INBOUND=80", "like 8080/tcp"},
		{"backward range", "KEYBRIDGE_INBOUND=90-80/tcp", "upwards"},
		{"IP", "IP=s3cret", "must be an IP address"},
		{"multicast MAC", "MAC=01:00:00:00:00:01", "unicast"},
		{"too long", lenient + "A=" + strings.Repeat("s3cret", cniargs.MaxSize), "over the limit"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			_, err := cniargs.Parse(tt.text)
			require.ErrorContains(t, err, tt.want)
			assert.NotContains(t, err.Error(), "s3cret")
		})
	}
}

func TestEncodeRefusesInjection(t *testing.T) {
	for _, pair := range []cniargs.Pair{{Key: "A", Value: "x;KEYBRIDGE_SECRET=other"}, {Key: "A=b", Value: "c"}, {Key: "A;B", Value: "c"}, {}} {
		_, err := cniargs.Encode(cniargs.Args{{Key: "IgnoreUnknown", Value: "1"}, pair})
		var bad *cniargs.Error
		require.ErrorAs(t, err, &bad, "%q", pair)
		assert.Equal(t, 2, bad.Position)
	}
}

// roundTrip checks that whatever is accepted comes back unchanged, and reports whether it was.
func roundTrip(t *testing.T, text, key, value string) bool {
	args, err := cniargs.Parse(text)
	if err != nil {
		return false
	}
	_, err = cniargs.Encode(args)
	require.NoError(t, err, "%q", text)
	if _, repeated := args.Get(key); repeated {
		return false
	}
	args = append(args, cniargs.Pair{Key: key, Value: value})
	if text, err = cniargs.Encode(args); err != nil {
		return false
	}
	again, err := cniargs.Parse(text)
	require.NoError(t, err)
	require.Equal(t, args, again)
	return true
}

func TestRoundTrip(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	words := []string{"A", "b", "=", "=", ";", " ", "é", "\n", "1400", "KEYBRIDGE_MTU", "IgnoreUnknown"}
	text := func() (s string) {
		for range 1 + random.IntN(3) {
			s += words[random.IntN(len(words))]
		}
		return s
	}
	accepted := 0
	for range 20000 {
		if roundTrip(t, "IgnoreUnknown=1;"+text()+"="+text(), text(), text()) {
			accepted++
		}
	}
	assert.Greater(t, accepted, 100)
}

func FuzzParse(f *testing.F) {
	f.Add("IgnoreUnknown=1;KEYBRIDGE_SECRET=vpn-{index};IP=10.0.0.2", "NOTE", "x=y")
	f.Add("KEYBRIDGE_INBOUND=1-2/tcp;KEYBRIDGE_BYPASS=::/0", "MAC", "02:00:00:00:00:01")
	f.Fuzz(func(t *testing.T, text, key, value string) { roundTrip(t, text, key, value) })
}

func ExampleParse() {
	args, _ := cniargs.Parse("IgnoreUnknown=1;KEYBRIDGE_SECRET=vpn;NOTE=x=y")
	fmt.Println(args.Get("NOTE"))

	_, err := cniargs.Parse("IgnoreUnknown=1;KEYBRIDGE_SECRT=vpn")
	fmt.Println(err)
	// Output:
	// x=y true
	// pair 2 (KEYBRIDGE_SECRT): unknown key: did you mean KEYBRIDGE_SECRET?
}

func ExampleEncode() {
	fmt.Println(cniargs.Encode(cniargs.Args{{Key: "KEYBRIDGE_SECRET", Value: "vpn"}, {Key: "KEYBRIDGE_MTU", Value: "1380"}}))

	_, err := cniargs.Encode(cniargs.Args{{Key: "KEYBRIDGE_SECRET", Value: "vpn;IP=10.0.0.1"}})
	fmt.Println(err)
	// Output:
	// KEYBRIDGE_SECRET=vpn;KEYBRIDGE_MTU=1380 <nil>
	// pair 1 (KEYBRIDGE_SECRET): the value holds ';', which cannot be escaped: remove it
}
