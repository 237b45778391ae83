package secret_test

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/pkg/secret"
)

func TestRedactedInEveryForm(t *testing.T) {
	const text = "hunter2"
	s, v := secret.New(map[string]string{"key": text}), secret.NewValue(text)
	type exported struct {
		S secret.Secret
		V *secret.Value
	}
	type unexported struct {
		s secret.Secret
		p *secret.Secret
		v secret.Value
		a any
	}
	for i, holder := range []any{
		s, &s, v, &v, exported{s, &v}, unexported{s, &s, v, v}, &unexported{s, &s, v, &v},
		map[string]any{"a": []any{s, v}}, []secret.Value{v}, fmt.Errorf("wrapped: %w", fmt.Errorf("%v %q", s, v)),
	} {
		var out bytes.Buffer
		for verb := 'A'; verb <= 'z'; verb++ {
			for _, flags := range []string{"", "+", "#", " ", "-20.3"} {
				fmt.Fprintf(&out, "%"+flags+string(verb), holder)
			}
		}
		require.NoError(t, json.NewEncoder(&out).Encode(holder))
		slog.New(slog.NewTextHandler(&out, nil)).Info("m", "k", holder, slog.Group("g", "k", holder))
		slog.New(slog.NewJSONHandler(&out, nil)).Info("m", "k", holder, slog.Group("g", "k", holder))
		for _, form := range []string{text, hex.EncodeToString([]byte(text)), "104 117 110"} {
			assert.NotContains(t, out.String(), form, "holder %d", i)
		}
	}
}

func TestZeroValuesAndCopies(t *testing.T) {
	assert.Empty(t, secret.Value{}.Reveal())
	assert.Empty(t, secret.Secret{}.Names())
	fields := map[string]string{"a": "1"}
	s := secret.New(fields)
	fields["a"] = "2"
	value, _ := s.Field("a")
	assert.Equal(t, "1", value.Reveal())
	_, ok := s.Field("b")
	assert.False(t, ok)
}

func Example() {
	s := secret.New(map[string]string{"token": "hunter2"})
	token, _ := s.Field("token")
	data, _ := json.Marshal(map[string]secret.Value{"token": token})

	fmt.Printf("%v %#v %s\n", s, token, data)
	fmt.Println(s.Names(), token.Reveal())
	// Output:
	// [REDACTED] [REDACTED] {"token":"[REDACTED]"}
	// [token] hunter2
}
