// Package spelling finds the name that a mistyped one was meant to be.
package spelling

import (
	"fmt"
	"strings"
	"unicode"

	"github.com/agnivade/levenshtein"
)

var separators = strings.NewReplacer("_", "", "-", "", " ", "", ".", "", "/", "", ":", "")

// Nearest returns the known name that word is a slip of, if there is one.
func Nearest(word string, known []string) (string, bool) {
	const maxSlips = 2
	word = separators.Replace(strings.ToLower(word))
	best, fewest := "", maxSlips+1
	for _, name := range known {
		plain := separators.Replace(strings.ToLower(name))
		if len(word) > len(plain)+maxSlips || len(plain) > len(word)+maxSlips {
			continue
		}
		slips := levenshtein.ComputeDistance(word, plain)
		// Two edits turn a short word into too many others, unless they only swap letters.
		if slips == maxSlips && len(plain) < 7 && !swapped(word, plain) {
			continue
		}
		if slips < fewest {
			best, fewest = name, slips
		}
	}
	return best, best != ""
}

// NearPrefix reports whether key begins with word, or with one slip of it, followed by a separator. Letter case does not count.
// Other programs' keys can begin like that too, so for annotations and labels use settings.IsAnnotation.
func NearPrefix(key, word string) bool {
	key = strings.ToLower(key)
	for end, r := range key[:min(len(key), len(word)+3)] {
		isSeparator := !unicode.IsLetter(r) && !unicode.IsDigit(r)
		if isSeparator && (levenshtein.ComputeDistance(key[:end], word) <= 1 || swapped(key[:end], word)) {
			return true
		}
	}
	return false
}

func swapped(word, name string) bool {
	for i := range len(name) - 1 {
		if word == name[:i]+name[i+1:i+2]+name[i:i+1]+name[i+2:] {
			return true
		}
	}
	return false
}

// Hint is the cure for an unknown word: the nearest known name, or all of them.
func Hint(word string, known []string) string {
	if name, ok := Nearest(word, known); ok {
		return fmt.Sprintf("did you mean %s?", name)
	}
	return "use one of " + strings.Join(known, ", ")
}
