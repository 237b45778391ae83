package config

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spelling"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// Parts of an entry belong to the runtime and to other plugins, so unknown keys cannot be refused there. This file finds
// keybridge's own keys among those: mistyped, or a brace too high or too deep. Such a key would have no effect.

const capabilitiesKey = "capabilities"

var (
	// ownKeys lacks gateways, whose near miss "gateway" is a key of other plugins. Without it, tickets are only refused.
	ownKeys = []string{
		"delegate", "masquerade", "defaults", "allow", "allowAlso", "requireSecret", "orchestrator", "store",
		"passSecrets", "tunnel", "timeout", "stateDir", "logFile", "logLevel",
	}
	// carrierKeys are CNI's, and carry a workload's settings.
	carrierKeys = []string{"args", "runtimeConfig", capabilitiesKey}
	// policyKeys are those of ownKeys without which a workload is protected less, and which no other plugin is known to have.
	policyKeys = []string{"defaults", "allow", "requireSecret", "orchestrator", "store", "tunnel"}

	ownCapabilities = []string{settings.ObjectKey, AnnotationsCapability}
)

// OwnKey returns the key of keybridge's entry that word is, or is a near miss of.
func OwnKey(word string) (key string, ok bool) { return spelling.Nearest(word, ownKeys) }

func refuseSlips(entry *strictjson.Object) {
	for _, key := range entry.Keys() {
		meant, isNear := spelling.Nearest(key, slices.Concat(ownKeys, carrierKeys))
		section := sectionOf(entry, key)
		switch {
		case isNear && meant != key:
			entry.Invalid(key, "unknown key: did you mean %s?", meant)
		case !isNear && settings.IsStray(entry, key):
			entry.Invalid(key, `has no effect here: give a setting for all workloads in defaults, as in "defaults": {"secret": "vpn"}`)
		case section != "":
			entry.Invalid(key, "has no effect here: put it inside %s", section)
		case key == settings.ObjectKey || key == "cni":
			entry.Invalid(key, `has no effect here: write a workload's settings as "args": {"cni": {"keybridge": {"secret": "vpn"}}}`)
		case key == AnnotationsCapability:
			entry.Invalid(key, "has no effect here: put it inside capabilities")
		}
	}
	capabilities := entry.Object(capabilitiesKey)
	for _, key := range capabilities.Keys() {
		meant, isNear := spelling.Nearest(key, ownCapabilities)
		if isNear && meant != key {
			capabilities.Invalid(key, "unknown capability: did you mean %s?", meant)
		} else if isNear {
			capabilities.Bool(key) // A runtime takes null for false.
		}
	}
	// The keys of the objects that keybridge reads whole have been checked there.
	for _, key := range entry.Keys() {
		if key == "delegate" || !slices.Contains(ownKeys, key) && key != "prevResult" {
			refuseBuried(entry, key, entry.Fields()[key], capabilities.Keys())
		}
	}
}

// sectionOf names the object below the entry that a key belongs in, or nothing.
func sectionOf(entry *strictjson.Object, key string) string {
	for _, section := range []string{"store", "orchestrator", "tunnel"} {
		if entry.Knows(section, key) && key != "type" && key != "name" {
			return section
		}
	}
	return ""
}

// refuseBuried searches the value at a path below the entry. granted lists the entry's own capabilities.
func refuseBuried(entry *strictjson.Object, path string, value json.RawMessage, granted []string) {
	// That is deeper than a slip goes. The limit keeps a deeply nested document from being decoded again and again.
	const maxDepth = 4
	isRead := slices.Contains([]string{"args.cni.keybridge", "runtimeConfig.keybridge", "runtimeConfig." + AnnotationsCapability}, path)
	var fields map[string]json.RawMessage
	if isRead || strings.Count(path, ".") >= maxDepth || json.Unmarshal(value, &fields) != nil {
		return
	}
	// Other plugins' arguments may have any name.
	isShared := path == "args.cni" || path == "runtimeConfig"
	isOwnPlace := isShared || path == capabilitiesKey
	isArgument := strings.HasPrefix(path, "args.") || strings.HasPrefix(path, "runtimeConfig.")
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		place := path + "." + key
		// A delegate may repeat a capability that the entry has.
		isRepeated := path == "delegate."+capabilitiesKey && slices.Contains(granted, key)
		switch {
		case key == "requireSecret" || slices.Contains(policyKeys, key) && !isArgument:
			entry.Invalid(place, "has no effect here: put %s directly into keybridge's entry", key)
		case key == string(settings.Secret) && (path == "delegate" || path == "args"):
			entry.Invalid(place, `has no effect here: put "defaults": {"secret": ...} directly into keybridge's entry`)
		case slices.Contains(ownCapabilities, key) && !isOwnPlace && !isRepeated:
			entry.Invalid(place, "has no effect here: it belongs inside args.cni, runtimeConfig or capabilities of keybridge's own entry")
		default:
			refuseBuried(entry, place, fields[key], granted)
		}
	}
}
