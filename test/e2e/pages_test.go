//go:build e2e

package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// This file reads the manual's commands, so that tests can run them as they are written.

// A block has commands, and the output that the page shows right after them, if any.
type block struct{ commands, shown string }

// providersAddress is the manual's example.
const providersAddress = "203.0.113.77"

// blocksOf returns a page's blocks in their order. The lab has no certificate, so it turns https into http.
func blocksOf(t testing.TB, page string) (blocks []block) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(lab.Root, "docs", page))
	require.NoError(t, err)
	pattern := regexp.MustCompile("(?s)```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?")
	for _, match := range pattern.FindAllStringSubmatch(string(text), -1) {
		blocks = append(blocks, block{commands: strings.ReplaceAll(match[1], "https://", "http://"), shown: match[2]})
	}
	require.NotEmpty(t, blocks, page)
	return blocks
}

// blockWith returns a page's one block whose commands have these words.
func blockWith(t testing.TB, page, words string) block {
	t.Helper()
	blocks := slices.DeleteFunc(blocksOf(t, page), func(b block) bool { return !strings.Contains(b.commands, words) })
	require.Len(t, blocks, 1, "%s has not one block with %q", page, words)
	return blocks[0]
}

// manual returns the commands of that block.
func manual(t testing.TB, page, words string) string {
	t.Helper()
	return blockWith(t, page, words).commands
}

// requireShown requires that the output has each line of the page's, in the same order.
// The page's example addresses are replaced with the lab's, which come in pairs.
func (b block) requireShown(t testing.TB, output string, addresses ...string) {
	t.Helper()
	lines := strings.Split(output, "\n")
	for shown := range strings.Lines(strings.NewReplacer(addresses...).Replace(b.shown)) {
		i := slices.IndexFunc(lines, linePattern(shown).MatchString)
		require.GreaterOrEqual(t, i, 0, "the manual shows %q after\n%s\nbut the output is\n%s", shown, b.commands, output)
		lines = lines[i+1:]
	}
}

// linePattern lets "..." stand for any text. The width of a column may differ, and so may a port that the kernel has chosen.
func linePattern(shown string) *regexp.Regexp {
	pattern := regexp.QuoteMeta(strings.Join(strings.Fields(shown), " "))
	pattern = regexp.MustCompile(`:\d{5} `).ReplaceAllLiteralString(pattern, `:\d+ `)
	pattern = strings.NewReplacer(` \.\.\.`, `.*`, `\.\.\.`, `.*`, " ", `\s+`).Replace(pattern)
	return regexp.MustCompile(`^\s*` + pattern + `\s*$`)
}
