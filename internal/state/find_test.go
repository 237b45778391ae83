package state

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFindByTheStartOfAnID(t *testing.T) {
	all := []Key{{"a", "abc1", "eth0"}, {"b", "abc1", "net1"}, {"a", "abd2", "eth0"}, {"a", "ab", "eth0"}}
	namesOf := map[Key][]string{}
	for _, key := range all {
		namesOf[key] = Dir(t.TempDir()).namesOf(key)
	}
	for name, want := range map[string]string{
		"abc":         "[a/abc1:eth0 b/abc1:net1]",
		"ab":          "[a/ab:eth0]",
		"b/abc1:net1": "[b/abc1:net1]",
		"a":           "give more of the id",
		"x":           "there is no workload",
		"":            "there is no workload",
	} {
		keys, err := findOne(all, namesOf, name)
		assert.Contains(t, fmt.Sprint(keys, err), want, name)
	}
}
