package runner

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParsePort(t *testing.T) {
	for text, want := range map[string]Port{
		"8080:80":               {"", 8080, 80, "tcp"},
		"5353:53/UDP":           {"", 5353, 53, "udp"},
		"127.0.0.1:8080:80/tcp": {"127.0.0.1", 8080, 80, "tcp"},
		"[::1]:8080:80":         {"::1", 8080, 80, "tcp"},
	} {
		port, err := ParsePort(text)
		require.NoError(t, err, text)
		assert.Equal(t, want, port)
	}
	for _, text := range []string{"", "80", ":80", "80:", "0:80", "80:65536", "localhost:8080:80", "8080:80/sctp"} {
		_, err := ParsePort(text)
		require.ErrorContains(t, err, "as in 8080:80", text)
	}
}

func TestPortsOverlap(t *testing.T) {
	for pair, want := range map[[2]string]bool{
		{"8080:80", "8080:81"}:                     true,
		{"8080:80", "127.0.0.1:8080:80"}:           true,
		{"127.0.0.1:8080:80", "127.0.0.2:8080:80"}: false,
		{"0.0.0.0:8080:80", "127.0.0.1:8080:80"}:   true,
		{"0.0.0.0:8080:80", "[::]:8080:80"}:        false,
		{"8080:80", "[::]:8080:80"}:                true,
		{"8080:80", "8080:80/udp"}:                 false,
		{"8080:80", "8081:80"}:                     false,
	} {
		first, _ := ParsePort(pair[0])
		second, _ := ParsePort(pair[1])
		assert.Equal(t, want, first.overlaps(second), pair)
		assert.Equal(t, want, second.overlaps(first), pair)
	}
}
