package health

import "time"

// An Event is what a caller has to tell.
type Event interface{ isEvent() }

// Poll is the notes on each endpoint, which cost little to read.
type Poll []Timestamps

// Woken says that a packet has passed through a tunnel that was resting.
type Woken struct{}

// Initiated says that the tunnel has been made to shake hands.
type Initiated struct{}

// Probed says whether a connection to the tunnel's probe has been made.
type Probed bool

// Searched says how long the slowest of the other servers took that have answered a trial. It is zero if none has.
type Searched time.Duration

func (Poll) isEvent()      {}
func (Snapshot) isEvent()  {}
func (Woken) isEvent()     {}
func (Initiated) isEvent() {}
func (Probed) isEvent()    {}
func (Searched) isEvent()  {}

// An Action is what a caller is to do next.
type Action struct {
	Verb Verb
	// Pause is how long the next [Poll] can wait, after a verb that no other event follows.
	Pause time.Duration
	// Cause and Silence say what is wrong and for how long, for [Search], [Unanswered] and [Move].
	Cause   Cause
	Silence time.Duration
}

// A Verb is a kind of action.
type Verb int

// The verbs.
const (
	Wait Verb = iota
	// Rest is Wait for a tunnel with nothing to watch until its next packet, of which [Woken] tells.
	Rest
	// AskEngine is followed by a [Snapshot].
	AskEngine
	// TriggerHandshake has a tunnel without a session send, and ForceHandshake ends its sessions first.
	// [Initiated] follows both.
	TriggerHandshake
	ForceHandshake
	// Probe starts one. [Probed] follows when that has ended, among the other events.
	Probe
	// Renew makes the tunnel a new flow to every NAT on its way, and Search also tries other servers.
	// [Searched] follows both.
	Renew
	Search
	// Answered, Unanswered and Move are verdicts. Move is to a server that the last search has found.
	Answered
	Unanswered
	Move
)
