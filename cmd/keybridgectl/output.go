package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/keybridge-cni/keybridge/internal/fault"
)

// A table is rows of cells. The first row may be a heading.
type table [][]string

func (t *table) add(cells ...string) { *t = append(*t, cells) }

// print writes value as JSON, or else the tables with a blank line between them. With failed
// set, the verb ends as a finding.
func (c *cli) print(value any, failed bool, tables ...table) (err error) {
	if c.json {
		err = printJSON(value)
	} else {
		err = printTables(tables)
	}
	if err == nil && failed {
		return errReported
	}
	return err
}

func printJSON(value any) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

func printTables(tables []table) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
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

// commas lists items in one cell.
func commas[T any](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = fmt.Sprint(item)
	}
	return strings.Join(texts, ",")
}
