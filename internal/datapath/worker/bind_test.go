package worker

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRunLength(t *testing.T) {
	many := func(count, size int) (sizes []int) {
		for range count {
			sizes = append(sizes, size)
		}
		return sizes
	}
	for name, tt := range map[string]struct {
		sizes []int
		want  int
	}{
		"one":                          {[]int{100}, 1},
		"a shorter one ends the run":   {[]int{100, 100, 60, 60}, 3},
		"a longer one begins the next": {[]int{100, 100, 120}, 2},
		"the kernel's count":           {many(100, 100), maxSegments},
		"the kernel's size":            {many(100, 1452), maxDatagram / 1452},
	} {
		var datagrams [][]byte
		for _, size := range tt.sizes {
			datagrams = append(datagrams, make([]byte, size))
		}
		assert.Equal(t, tt.want, runLength(datagrams), name)
	}
}
