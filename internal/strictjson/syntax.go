package strictjson

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
)

// CheckSyntax says in which line a text stops being JSON, and how to correct that. It quotes nothing of the text.
func CheckSyntax(data []byte) error {
	syntax, isWrong := errors.AsType[*json.SyntaxError](json.Unmarshal(data, new(json.RawMessage)))
	if !isWrong {
		return nil
	}
	// The offset is just past the first byte that is wrong.
	at := max(int(syntax.Offset)-1, 0)
	before, wrong := bytes.TrimSpace(data[:at]), data[at:]
	cure := "look there for a missing comma, quote or bracket"
	switch {
	case len(bytes.TrimSpace(data)) == 0:
		cure = "it is empty, so write at least {}"
	case startsWithAny(wrong, "/", "#"):
		cure = "remove the comment, since JSON has none"
	case startsWithAny(wrong, "}", "]") && bytes.HasSuffix(before, []byte(",")):
		cure = "remove the comma after the last item"
		at = bytes.LastIndexByte(data[:at], ',')
	case startsWithAny(wrong, "`"):
		cure = "remove the backticks, which belong to the page that it was copied from"
	case startsWithAny(wrong, "'", "“", "”"):
		cure = "use straight double quotes"
	}
	return fmt.Errorf("is not valid JSON in line %d: %s", 1+bytes.Count(data[:at], []byte("\n")), cure)
}

func startsWithAny(text []byte, prefixes ...string) bool {
	for _, prefix := range prefixes {
		if bytes.HasPrefix(text, []byte(prefix)) {
			return true
		}
	}
	return false
}
