package config

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"

	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// This file has what keeps a group's replicas alike: the fingerprint of their identity, and the hash of their file.

func readFingerprint(o *strictjson.Object) string {
	text := o.String("fingerprint", "")
	hash, err := base64.StdEncoding.Strict().DecodeString(text)
	if text != "" && (err != nil || len(hash) != sha256.Size) {
		o.Invalid("fingerprint", "must be what keybridge-gateway identity has written here, which is also each ticket's Fingerprint")
	}
	return text
}

// CheckFingerprint refuses an identity that is not the one which the file names. whose says where it is from.
func (c *Config) CheckFingerprint(fingerprint, whose string) error {
	if c.Fingerprint == "" || c.Fingerprint == fingerprint {
		return nil
	}
	return fmt.Errorf("the identity in %s is not the one with the configuration's fingerprint, and no ticket would work with it: "+
		"get the right one from a replica, with keybridge-gateway identity", whose)
}

// AddFingerprint writes a fingerprint into a file that has none.
func AddFingerprint(path, fingerprint string) error {
	return edit(path, func(d Document) (Document, error) {
		d, _ = d.with(nil, fmt.Sprintf(`"fingerprint": %q`, fingerprint))
		_, err := d.Parse()
		return d, err
	})
}

// hashOf stands for all that replicas must agree on, however the file is laid out. The text must be a JSON object.
func hashOf(text []byte) string {
	var keys map[string]any
	_ = json.Unmarshal(text, &keys)
	for _, ofMachine := range []string{"stateDir", "secretsDir", "identityFile", "link", "metrics", "engine", "resolvers"} {
		delete(keys, ofMachine)
	}
	sorted, _ := json.Marshal(keys)
	hash := sha256.Sum256(sorted)
	return hex.EncodeToString(hash[:6])
}
