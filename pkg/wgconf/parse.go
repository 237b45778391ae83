package wgconf

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/keybridge-cni/keybridge/internal/spelling"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

type section string

const (
	interfaceSection section = "[Interface]"
	peerSection      section = "[Peer]"
	// unknownSection silences the lines below a header that has been reported.
	unknownSection section = "?"
	// otherSection is another client's, such as wireproxy's [Socks5].
	otherSection section = "other"
)

type parser struct {
	Config
	last     *Parser
	section  section
	line     int
	problems []error
	// peerLines holds the line of each peer's header.
	peerLines  []int
	allowedIPs int
	// unfinished is set on a last line without a line break.
	unfinished bool
}

// Parse reads a file in UTF-8, or in UTF-16 with a byte order mark. The error joins a
// [Problem] for each bad line.
func Parse(data []byte) (*Config, error) { return new(Parser).Parse(data) }

// A Parser is faster than [Parse] for many files, as in a provider's archive: it derives the public key
// once for files in a row that have the same private key. Its zero value is ready, and is for one goroutine.
type Parser struct {
	privateKey secret.Value
	publicKey  string
}

// Parse is the function [Parse].
func (last *Parser) Parse(data []byte) (*Config, error) {
	if len(data) > MaxSize {
		return nil, Problem{Reason: fmt.Sprintf("the file has %d bytes, and the limit is %d", len(data), MaxSize)}
	}
	text, err := decode(data)
	if err != nil || strings.ContainsRune(text, 0) {
		return nil, cmp.Or[error](foreignFormat(text), Problem{Reason: "this is not a text file: save it as UTF-8"})
	}
	p := parser{last: last}
	for line := range strings.Lines(text) {
		p.line++
		if len(p.problems) >= maxProblems {
			break
		}
		p.unfinished = !strings.HasSuffix(line, "\n")
		line, _, _ = strings.Cut(line, "#")
		p.readLine(strings.TrimSpace(line))
	}
	// After a bad line, what is missing would only repeat its problem.
	if p.problems == nil {
		p.checkWhole()
	}
	if p.problems != nil {
		return nil, cmp.Or(foreignFormat(text), errors.Join(p.problems...))
	}
	p.checkOverlaps()
	return &p.Config, nil
}

// Unfinished reports whether a file lacks its final line break, as many whole ones do, and nearly
// every one that has been cut off. field is the key on that last line, if it has a known one.
func Unfinished(data []byte) (field string, unfinished bool) {
	text, _ := decode(data)
	last := text[strings.LastIndexByte(text, '\n')+1:]
	key, _, isPair := strings.Cut(last, "=")
	i := findField(squeeze(key))
	if isPair && i >= 0 {
		field = fields[i].name
	}
	return field, last != ""
}

var lineBreaks = strings.NewReplacer("\r\n", "\n", "\r", "\n")

func decode(data []byte) (string, error) {
	text, _, err := transform.String(unicode.BOMOverride(unicode.UTF8.NewDecoder()), string(data))
	return lineBreaks.Replace(text), err
}

func findField(key string) int {
	return slices.IndexFunc(fields, func(f field) bool { return strings.EqualFold(f.name, key) })
}

func (p *parser) fail(line int, field, reason string) {
	p.problems = append(p.problems, Problem{line, field, reason})
}

func (p *parser) warn(line int, field, reason string) {
	if len(p.Warnings) < maxProblems {
		p.Warnings = append(p.Warnings, Problem{line, field, reason})
	}
}

func (p *parser) readLine(line string) {
	key, value, isPair := strings.Cut(line, "=")
	switch {
	case line == "":
	case line[0] == '[':
		p.readHeader(squeeze(line))
	case p.section == unknownSection:
	case p.section == otherSection:
		// A peer under a header that is not understood would lose its routes.
		i := findField(squeeze(key))
		if isPair && i >= 0 && fields[i].read != nil {
			p.fail(p.line, fields[i].name, fmt.Sprintf("belongs under %s, and stands in an unknown section", fields[i].section))
		}
	case line[0] == ';':
		p.fail(p.line, "", "';' does not start a comment: use '#'")
	case !isPair:
		p.fail(p.line, "", "expected Key = value, [Interface] or [Peer]: start a comment with '#', and keep a value on one line")
	default:
		p.readPair(squeeze(key), strings.TrimSpace(value))
	}
}

func (p *parser) readHeader(header string) {
	switch {
	case strings.EqualFold(header, string(interfaceSection)):
		p.section = interfaceSection
	case isOtherSection(header):
		p.section = otherSection
		p.warn(p.line, "", "this section is for another client, and is ignored")
	case !strings.EqualFold(header, string(peerSection)):
		p.section = unknownSection
		p.fail(p.line, "", "unknown section: write [Interface] or [Peer] on a line of its own")
	case len(p.Peers) == MaxPeers:
		p.section = unknownSection
		p.fail(p.line, "", fmt.Sprintf("the limit is %d peers", MaxPeers))
	default:
		p.section = peerSection
		p.Peers = append(p.Peers, Peer{})
		p.peerLines = append(p.peerLines, p.line)
	}
}

// isOtherSection is false for whatever may have been meant as one of WireGuard's own.
func isOtherSection(header string) bool {
	_, slip := spelling.Nearest(header, []string{string(interfaceSection), string(peerSection)})
	return !slip && regexp.MustCompile(`^\[[A-Za-z][\w.-]{0,31}\]$`).MatchString(header) &&
		!regexp.MustCompile(`(?i)peer|interface`).MatchString(header)
}

func (p *parser) readPair(key, value string) {
	i := findField(key)
	if i < 0 {
		// The key is not shown: a private key on a line of its own ends in '=' too.
		var known []string
		for _, f := range fields {
			if f.section == p.section || p.section == "" && f.section != "" {
				known = append(known, f.name)
			}
		}
		p.fail(p.line, "", "unknown key: "+spelling.Hint(key, known))
		return
	}
	f := fields[i]
	switch {
	case f.section != p.section && f.section != "":
		p.fail(p.line, f.name, fmt.Sprintf("belongs under %s", f.section))
	case f.refused != "":
		p.fail(p.line, f.name, f.refused)
	case f.read == nil:
		p.warn(p.line, f.name, f.ignored)
	case f.optional && value == "" && !p.unfinished:
		p.warn(p.line, f.name, "is empty, and is ignored")
	default:
		p.readValue(f, value)
	}
}

func (p *parser) readValue(f field, value string) {
	err := f.read(p, value)
	switch {
	case err == nil:
	case strings.ContainsAny(value, `"'“”‘’`):
		p.fail(p.line, f.name, "has quotes, which WireGuard does not take: write the value without quotes")
	default:
		p.fail(p.line, f.name, err.Error())
	}
}

func (p *parser) checkWhole() {
	if p.PublicKey == "" {
		p.fail(0, "PrivateKey", "is missing: add it under [Interface]")
	}
	if len(p.Addresses) == 0 {
		p.fail(0, "Address", "is missing: add the tunnel's address under [Interface]")
	}
	if len(p.Peers) == 0 {
		p.fail(0, "", "there is no [Peer]: add the gateway")
	} else if p.allowedIPs == 0 {
		p.fail(p.peerLines[0], "AllowedIPs", "no peer has any, so nothing would use the tunnel: add 0.0.0.0/0, ::/0 for all traffic")
	}
	seen := map[string]int{}
	for i, peer := range p.Peers {
		line := p.peerLines[i]
		switch {
		case peer.PublicKey == "":
			p.fail(line, "PublicKey", "is missing from this [Peer]")
		case peer.PublicKey == p.PublicKey:
			p.fail(line, "PublicKey", "is this file's own: give the other side's")
		case seen[peer.PublicKey] != 0:
			p.fail(line, "PublicKey", fmt.Sprintf("repeats the [Peer] of line %d: keep one", seen[peer.PublicKey]))
		}
		seen[peer.PublicKey] = line
	}
}

// checkOverlaps warns of what WireGuard does in silence: it gives a prefix to the last peer that lists it.
func (p *parser) checkOverlaps() {
	owners := map[netip.Prefix]int{}
	for i, peer := range p.Peers {
		for _, prefix := range peer.AllowedIPs {
			owners[prefix] = i
		}
	}
	for i, peer := range p.Peers {
		lost := slices.DeleteFunc(slices.Clone(peer.AllowedIPs), func(prefix netip.Prefix) bool { return owners[prefix] == i })
		if len(lost) == 0 {
			continue
		}
		outcome := "does not get that range"
		if len(lost) == len(peer.AllowedIPs) {
			outcome = "gets nothing"
		}
		p.warn(p.peerLines[i], "AllowedIPs",
			fmt.Sprintf("the [Peer] of line %d lists %s too, so this peer %s: give each server a file of its own",
				p.peerLines[owners[lost[0]]], lost[0], outcome))
	}
}

// squeeze removes all white space.
func squeeze(text string) string { return strings.Join(strings.Fields(text), "") }
