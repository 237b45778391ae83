package health

import "time"

// An Event is what a caller has to tell: a [Glance], a [Look], [Initiated] or [Probed].
type Event interface{ isEvent() }

// Glance is the notes on each endpoint, which cost little to read.
type Glance []Notes

// Initiated says that the tunnel has been made to shake hands.
type Initiated struct{}

// Probed says whether a connection to the tunnel's probe has been made.
type Probed bool

func (Glance) isEvent()    {}
func (Look) isEvent()      {}
func (Initiated) isEvent() {}
func (Probed) isEvent()    {}

// An Action is what a caller is to do next.
type Action struct {
	Verb Verb
	// Pause is how long the next event can wait, for [Wait], [Answered] and [Unanswered].
	Pause time.Duration
	// Cause is that of [Unanswered].
	Cause Cause
}

// A Verb is a kind of action.
type Verb int

// The verbs, each with the event that follows it.
const (
	// Wait is followed by a [Glance] or a [Look].
	Wait Verb = iota
	// AskEngine is followed by a [Look].
	AskEngine
	// TriggerHandshake has a tunnel without a session send, and ForceHandshake ends its sessions first.
	// [Initiated] follows both.
	TriggerHandshake
	ForceHandshake
	// Probe is followed by [Probed].
	Probe
	// Answered and Unanswered end a challenge. They are followed like Wait.
	Answered
	Unanswered
)
