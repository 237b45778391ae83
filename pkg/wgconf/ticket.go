package wgconf

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/spelling"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// MaxTicketSize is the limit of a ticket's text.
const MaxTicketSize = 16 << 10

const ticketHeader = "[Ticket]"

// Ticket lets any number of workloads enrol at one keybridge gateway. It stands wherever a WireGuard file can.
type Ticket struct {
	// Endpoint is the gateway's, for enrolment over TCP and for WireGuard over UDP.
	Endpoint Endpoint
	// Fingerprint is the SHA-256 of the gateway's public TLS key, in base64.
	Fingerprint string
	// Token is 32 bytes in base64.
	Token secret.Value
}

// Text returns the ticket as it is stored.
func (t Ticket) Text() secret.Value {
	return secret.NewValue(fmt.Sprintf("%s\nEndpoint = %s\nFingerprint = %s\nToken = %s\n",
		ticketHeader, t.Endpoint, t.Fingerprint, t.Token.Reveal()))
}

// IsTicket reports whether a text begins with the section [Ticket], after any comments.
func IsTicket(data []byte) bool {
	text, _ := decode(data[:min(len(data), MaxTicketSize)])
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		line = squeeze(line)
		if line != "" {
			return strings.EqualFold(line, ticketHeader)
		}
	}
	return false
}

// ParseTicket reads a ticket by the rules of [Parse]. No error repeats a part of it.
func ParseTicket(data []byte) (*Ticket, error) {
	if len(data) > MaxTicketSize {
		return nil, Problem{Reason: fmt.Sprintf("the ticket has %d bytes, and the limit is %d", len(data), MaxTicketSize)}
	}
	if !IsTicket(data) {
		return nil, Problem{Reason: "this is not a ticket, which begins with " + ticketHeader}
	}
	text, _ := decode(data)
	var (
		t        Ticket
		problems []error
		number   int
	)
	given := map[string]bool{}
	for line := range strings.Lines(text) {
		number++
		line, _, _ = strings.Cut(line, "#")
		key, value, _ := strings.Cut(squeeze(line), "=")
		i := slices.IndexFunc(ticketKeys, func(known string) bool { return strings.EqualFold(known, key) })
		switch {
		case key+value == "" || len(problems) == maxProblems:
		case strings.HasPrefix(key, "[") && given[ticketHeader] || i >= 0 && given[ticketKeys[i]]:
			return nil, Problem{Line: number, Reason: "a file holds one ticket and nothing else: give each server a file of its own"}
		case strings.HasPrefix(key, "["):
			given[ticketHeader] = true
		case i < 0:
			problems = append(problems, Problem{Line: number, Reason: "unknown key: " + spelling.Hint(key, ticketKeys)})
		default:
			given[ticketKeys[i]] = true
			if err := t.read(ticketKeys[i], value); err != nil {
				problems = append(problems, Problem{number, ticketKeys[i], err.Error()})
			}
		}
	}
	for _, key := range ticketKeys {
		if !given[key] {
			problems = append(problems, Problem{Field: key, Reason: "is missing: copy the whole ticket again"})
		}
	}
	if problems != nil {
		return nil, errors.Join(problems...)
	}
	return &t, nil
}

var ticketKeys = []string{"Endpoint", "Fingerprint", "Token"}

func (t *Ticket) read(key, value string) (err error) {
	switch key {
	case "Endpoint":
		t.Endpoint, err = ParseEndpoint(value)
	case "Fingerprint":
		t.Fingerprint, _, err = parseKey(value)
	default:
		value, _, err = parseKey(value)
		t.Token = secret.NewValue(value)
	}
	return err
}
