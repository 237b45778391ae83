package lab

import (
	"fmt"
	"os"
	"slices"
)

// Program is the [T] of what is no test: the first thing that goes wrong ends it.
type Program struct {
	cleanups []func()
}

// Helper does nothing.
func (*Program) Helper() {}

// FailNow ends the program.
func (*Program) FailNow() { os.Exit(1) }

// Errorf prints a failure, and ends the program.
func (p *Program) Errorf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, format, args...)
	p.FailNow()
}

// Cleanup keeps f for [Program.Close].
func (p *Program) Cleanup(f func()) { p.cleanups = append(p.cleanups, f) }

// Close runs the clean-ups, the latest first.
func (p *Program) Close() {
	for _, cleanup := range slices.Backward(p.cleanups) {
		cleanup()
	}
}
