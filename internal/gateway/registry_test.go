package gateway

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
)

func openSmall(t *testing.T) (*registry, func(n int, asked ...netip.Addr) (change, error)) {
	t.Helper()
	c := example(t)
	c.Subnets = [2]netip.Prefix{netip.MustParsePrefix("10.78.0.0/28")}
	r, err := openRegistry(c, time.Second)
	require.NoError(t, err)
	t.Cleanup(func() { _ = r.db.Close() })
	return r, func(n int, asked ...netip.Addr) (change, error) {
		request := enrol.Request{Lease: fmt.Sprintf("%064x", n), PublicKey: enrol.Key{byte(n)}, Addresses: asked}
		return r.lease(&ticket{ticket1: ticket1{Profile: "billing"}}, "billing", request, netip.Addr{})
	}
}

func TestWorkloadsKeepTheirAddressesInAnyOrder(t *testing.T) {
	first, leaseAtFirst := openSmall(t)
	_, leaseAtSecond := openSmall(t)
	granted := map[int][]netip.Addr{}
	for n := range first.Room() {
		c, err := leaseAtFirst(n)
		require.NoError(t, err)
		granted[n] = c.now.Addresses
	}
	assert.Len(t, first.bySlot, first.Room())
	_, err := leaseAtFirst(99)
	require.ErrorIs(t, err, refusedExhausted)

	for n := first.Room() - 1; n >= 0; n-- {
		c, err := leaseAtSecond(n, granted[n]...)
		require.NoError(t, err)
		assert.Equal(t, granted[n], c.now.Addresses)
	}
	c, err := leaseAtSecond(1, granted[2]...)
	require.NoError(t, err)
	assert.True(t, c.isNone(), "an address that is in use is not granted")
}

func TestFailedSaveTakesItsBatchBack(t *testing.T) {
	r, lease := openSmall(t)
	stays, err := lease(1, netip.MustParseAddr("10.78.0.5"))
	require.NoError(t, err)
	require.NoError(t, r.save([]change{stays}))
	moves, _ := lease(1, netip.MustParseAddr("10.78.0.6"))
	follows, _ := lease(2, netip.MustParseAddr("10.78.0.5"))
	require.NoError(t, r.db.Close())
	require.ErrorIs(t, r.save([]change{moves, follows}), errUnwritable)
	assert.Equal(t, []int{1, 1, 1, 1}, []int{len(r.leases), len(r.byKey), len(r.bySlot), r.peers["billing"]})
	assert.Same(t, stays.now, r.bySlot[5])
}

func FuzzIdentity(f *testing.F) {
	f.Add(newIdentity().text())
	f.Add(`{"format": 1, "tlsSeed": "AA=="}`)
	f.Fuzz(func(t *testing.T, text string) {
		i, err := parseIdentity([]byte(text))
		if err != nil {
			require.Zero(t, i)
			return
		}
		_, err = i.certificate()
		require.NoError(t, err)
	})
}
