package reconcile

import (
	"fmt"
	"slices"

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

// Changes is what a call has changed.
type Changes struct {
	parts   []datapath.Part
	remarks []string
}

func (c *Changes) touch(parts ...datapath.Part) {
	for _, part := range parts {
		if !slices.Contains(c.parts, part) {
			c.parts = append(c.parts, part)
		}
	}
}

// Remark adds a change that is no part of the datapath.
func (c *Changes) Remark(format string, args ...any) {
	c.remarks = append(c.remarks, fmt.Sprintf(format, args...))
}

// Has reports whether a part has been changed.
func (c Changes) Has(part datapath.Part) bool { return slices.Contains(c.parts, part) }

// MayCure reports whether a change could have made an unanswered tunnel answer.
func (c Changes) MayCure() bool {
	return slices.ContainsFunc(c.parts, func(part datapath.Part) bool {
		return part != datapath.PartKillSwitch && part != datapath.PartFrameFilter
	})
}

// Words lists the changes for the operator. It is never nil.
func (c Changes) Words() []string {
	words := []string{}
	for _, part := range c.parts {
		words = append(words, string(part))
	}
	return append(words, c.remarks...)
}
