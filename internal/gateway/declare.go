package gateway

import (
	"cmp"
	"crypto/sha256"
	"fmt"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
)

// This file puts tickets into the configuration's file, where every replica finds them.

// Declare adds a new ticket to the file at path, and returns its text. t gives its name and its expiry.
// identityCopy names a file with the identity, and may be empty.
func Declare(path string, c *config.Config, identityCopy string, owner config.Owner, t config.Ticket) (string, error) {
	fingerprint, err := fingerprintOf(c, identityCopy)
	if err != nil {
		return "", err
	}
	token := newToken()
	t.Hash = enrol.Hash(token)
	if err := config.Declare(path, map[config.Owner][]config.Ticket{owner: {t}}); err != nil {
		return "", err
	}
	return ticketText(c.Endpoint, fingerprint, token, owner), nil
}

// fingerprintOf needs no private key if the configuration has the fingerprint.
func fingerprintOf(c *config.Config, identityCopy string) (string, error) {
	path := cmp.Or(identityCopy, c.IdentityFile)
	switch {
	case c.Fingerprint != "" && identityCopy == "":
		return c.Fingerprint, nil
	case path != "":
		i, err := readIdentity(path)
		if err != nil {
			return "", fmt.Errorf("%w; or add the Fingerprint of any of the gateway's tickets to the configuration, as fingerprint", err)
		}
		return i.fingerprint(), c.CheckFingerprint(i.fingerprint(), path)
	}
	text, err := RunCommand[string](c, "Identity", "")
	if err != nil {
		return "", err
	}
	i, err := parseIdentity([]byte(text))
	if err != nil {
		return "", err
	}
	return i.fingerprint(), nil
}

// DeclareStored adds the state folder's tickets to the file at path, each under its id, and counts them. A gateway
// drops its stored copy of a ticket as soon as it reads that it is declared.
func DeclareStored(path string, c *config.Config) (int, error) {
	stored, err := RunCommand[map[string]ticket1](c, "Stored", "")
	if err != nil {
		return 0, err
	}
	byProfile := map[config.Owner][]config.Ticket{}
	for id, t := range stored {
		if err := c.CheckProfile(t.Profile); err != nil {
			return 0, fmt.Errorf("the ticket %s cannot be declared, so revoke it first: %w", id, err)
		}
		var hash [sha256.Size]byte
		copy(hash[:], t.Hash)
		owner := config.Owner{Profile: t.Profile}
		byProfile[owner] = append(byProfile[owner], config.Ticket{Name: id, Hash: hash})
	}
	if err := config.Declare(path, byProfile); err != nil {
		return 0, err
	}
	declared, err := config.Load(path)
	if err != nil {
		return 0, err
	}
	_, err = RunCommand[string](declared, "Follow", "")
	return len(stored), err
}
