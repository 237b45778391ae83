// Package output prints what the command line tools have to say, as tables or as JSON.
package output

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode/utf8"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

const gap = 2

// A Table is rows of cells. The first row may be a heading.
type Table [][]string

// Add appends a row.
func (t *Table) Add(cells ...string) { *t = append(*t, cells) }

// Fit shortens the widest columns until no line is longer than width.
func (t Table) Fit(width int) Table {
	widths := make([]int, len(t[0]))
	for _, row := range t {
		for i := range row {
			row[i] = fault.Printable(row[i])
			widths[i] = max(widths[i], utf8.RuneCountInString(row[i]))
		}
	}
	width -= gap * (len(widths) - 1)
	for _, w := range widths {
		width -= w
	}
	for ; width < 0; width++ {
		widths[slices.Index(widths, slices.Max(widths))]--
	}
	for _, row := range t {
		for i, cell := range row {
			if utf8.RuneCountInString(cell) > widths[i] {
				row[i] = string([]rune(cell)[:widths[i]-1]) + "…"
			}
		}
	}
	return t
}

// JSON prints a value.
func JSON(value any) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

// Tables prints each, with a blank line between them.
func Tables(tables ...Table) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, gap, ' ', 0)
	for i, t := range tables {
		if i > 0 {
			fmt.Fprintln(w)
		}
		for _, row := range t {
			for j, cell := range row {
				row[j] = cmp.Or(fault.Printable(cell), "-")
			}
			fmt.Fprintln(w, strings.Join(row, "\t"))
		}
	}
	return w.Flush()
}

// Commas lists items in one cell.
func Commas[T any](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = fmt.Sprint(item)
	}
	return strings.Join(texts, ",")
}
