package strictjson

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSyntaxErrorsHaveTheLineAndTheCure(t *testing.T) {
	for text, says := range map[string]string{
		"{\n  // why\n  \"a\": 1\n}": "line 2: remove the comment",
		"{\n  \"a\": 1 # why\n}":     "line 2: remove the comment",
		"{\n  \"a\": [1,\n  ]\n}":    "line 2: remove the comma",
		"{\n  \"a\": 1,\r\n\r\n}":    "line 2: remove the comma",
		"{\n  \"a\": “b”\n}":         "line 2: use straight double quotes",
		"{\n  \"a\": 1\n  \"b\": 2}": "line 3: look there for a missing comma",
		"{\n  \"a\": s3cret\n}":      "line 2: look there",
		"```json\n{}\n```":           "line 1: remove the backticks",
		"":                           "it is empty",
	} {
		err := Parse([]byte(text), "").Err()
		require.ErrorContains(t, err, says, text)
		assert.NotContains(t, err.Error(), "s3")
	}
}

func TestWholeNumbersInAnyForm(t *testing.T) {
	o := Parse([]byte(`{"a": 50.0, "b": 5e1, "c": 50.5, "d": "50", "e": 1e300}`), "")
	assert.Equal(t, []int{50, 50}, []int{o.Int("a"), o.Int("b")})
	require.NoError(t, o.Err())
	for key, says := range map[string]string{"c": "c: must be a whole number", "d": "d: must be a whole number, without quotes", "e": "e: must be"} {
		assert.Zero(t, o.Int(key))
		require.ErrorContains(t, o.Err(), says)
	}
}
