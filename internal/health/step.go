package health

import "time"

// An Event is what a caller has to report.
type Event interface{ isEvent() }

// Poll has the timestamps of each endpoint, which cost little to read.
type Poll []Timestamps

// Woken says that a packet has passed through an idle tunnel.
type Woken struct{}

// Initiated says that the tunnel has been made to shake hands.
type Initiated struct{}

// Probed says whether a connection to the tunnel's probe has been made.
type Probed bool

// Searched is the round trip of the other server that a search has found. It is zero if none has answered.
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
	// Cause and Silence say what is wrong and for how long, for [Search], [Unanswered] and [FailOver].
	Cause   Cause
	Silence time.Duration
}

// A Verb is a kind of action.
type Verb int

// The verbs.
const (
	Wait Verb = iota
	// Idle is Wait for a tunnel that needs no poll before its next packet. [Woken] reports that packet.
	Idle
	// AskEngine is followed by a [Snapshot].
	AskEngine
	// AskGateway finds out whether another replica has taken over a ticket's gateway. Otherwise it is Wait.
	AskGateway
	// TriggerHandshake has a tunnel without a session send, and ForceHandshake ends its sessions first.
	// [Initiated] follows both.
	TriggerHandshake
	ForceHandshake
	// Probe starts the tunnel's probe. Other events may come before [Probed] reports its outcome.
	Probe
	// Renew makes the tunnel a new flow to every NAT on its way, and Search also tries other servers.
	// [Searched] follows both.
	Renew
	Search
	// Answered, Unanswered and FailOver are verdicts. FailOver goes to the server that the last search has found.
	Answered
	Unanswered
	FailOver
)
