// Package fault gives errors the CNI code that a runtime sees.
package fault

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// Code is a CNI error code. Those from 100 to 102 are keybridge's own.
type Code uint

// The codes of docs/errors.md.
const (
	Unknown     Code = 3
	BadArgs     Code = 4
	IO          Code = 5
	Undecodable Code = 6
	BadConfig   Code = 7
	BadNetNS    Code = 8
	TryAgain    Code = 11
	Unavailable Code = 50
	Denied      Code = 100
	Missing     Code = 101
	Unusable    Code = 102
	Internal    Code = 999
)

// maxReported keeps a reply readable when the input is wrong on every line.
const maxReported = 10

type coded struct {
	code Code
	error
}

func (c *coded) Unwrap() error { return c.error }

// New formats an error as fmt.Errorf does, and gives it a code.
func New(code Code, format string, args ...any) error {
	return &coded{code, fmt.Errorf(format, args...)}
}

// Each gives a code and a prefix to every error that err joins.
func Each(code Code, prefix string, err error) error {
	var all []error
	for _, one := range List(err) {
		all = append(all, New(code, "%s%w", prefix, one))
	}
	return errors.Join(all...)
}

// CodeOf returns the outermost code in err, or Internal.
func CodeOf(err error) Code {
	if c, ok := errors.AsType[*coded](err); ok {
		return c.code
	}
	return Internal
}

// List takes apart what errors.Join put together.
func List(err error) []error {
	if err == nil {
		return nil
	}
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok {
		return []error{err}
	}
	var all []error
	for _, one := range joined.Unwrap() {
		all = append(all, List(one)...)
	}
	return all
}

// Message renders err as one printable line.
func Message(err error) string {
	all := List(err)
	var lines []string
	for _, one := range all[:min(len(all), maxReported)] {
		lines = append(lines, Printable(one.Error()))
	}
	if len(all) > maxReported {
		lines = append(lines, fmt.Sprintf("and %d more", len(all)-maxReported))
	}
	return strings.Join(lines, "; ")
}

// Printable escapes whatever a terminal or a log reader could take for more than text.
func Printable(text string) string {
	var out strings.Builder
	for _, r := range text {
		if strconv.IsPrint(r) {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return out.String()
}

// Last remembers a loop's latest error, so that one which lasts is logged once.
type Last struct{ message string }

// IsNew takes each round's outcome, and is true for an error that differs from the one before.
func (l *Last) IsNew(err error) bool {
	before := l.message
	l.message = Message(err)
	return err != nil && l.message != before
}

// OneLine is [Printable] with each run of white space made one blank.
func OneLine(text string) string { return Printable(strings.Join(strings.Fields(text), " ")) }
