package output

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestFitShortensTheWidestColumn(t *testing.T) {
	rows := Table{{"ID", "NAME"}, {"a1", "ääääääääääää"}, {"b2", "short"}}
	assert.Equal(t, Table{{"ID", "NAME"}, {"a1", "äääää…"}, {"b2", "short"}}, rows.Fit(10))
	assert.NotContains(t, Table{{"a\x1b[2Jb"}}.Fit(80)[0][0], "\x1b")
}
