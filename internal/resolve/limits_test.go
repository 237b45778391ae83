package resolve_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// ranges lists so many in one network of IPv4, of which none can be merged with another.
func ranges(network, count int) string {
	var list strings.Builder
	for i := range count {
		fmt.Fprintf(&list, "100.%d.%d.%d,", network, i/128, i%128*2)
	}
	return list.String()
}

func TestLimitsOfASecretsRanges(t *testing.T) {
	repeated := strings.Repeat("::/0,", 32768)
	for refusal, lists := range map[string][]string{
		"65538 separate ranges, and the limit is 65536": {ranges(0, 21846), ranges(1, 21846), ranges(2, 21846)},
		"more than 250000 AllowedIPs together":          slices.Repeat([]string{repeated}, 56),
	} {
		fields := map[string]string{}
		for i, list := range lists {
			fields[fmt.Sprint(i, ".conf")] = file("10.0.0.2", "", list)
		}
		_, _, err := (&resolve.Lookup{Field: "wireguard"}).Propose("wg0", store.Item{Secret: secret.New(fields)}, settings.Values{})
		require.ErrorContains(t, err, refusal)
		assert.Equal(t, fault.Unusable, fault.CodeOf(err))
	}
}
