package gateway

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/big"
	"os"
	"path/filepath"
	"time"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
	"github.com/keybridge-cni/keybridge/pkg/secret"
	"github.com/keybridge-cni/keybridge/pkg/wgconf"
)

// This file has a gateway's two private keys, which its replicas share.

func newIdentity() identity1 { return identity1{format, randomKey(), randomKey()} }

func (i identity1) isWhole() bool {
	return i.Format == format && len(i.TLSSeed) == 32 && len(i.WireGuardKey) == 32
}

func (i identity1) text() string {
	data, _ := json.Marshal(i) // It always has a JSON form.
	return string(data) + "\n"
}

// parseIdentity quotes nothing of the text in its error, since the text holds private keys.
func parseIdentity(text []byte) (i identity1, err error) {
	if json.Unmarshal(text, &i) != nil || !i.isWhole() {
		return identity1{}, errors.New("this is not what keybridge-gateway identity prints, or is from a later release: " +
			"copy the whole file again")
	}
	return i, nil
}

func readIdentity(path string) (identity1, error) {
	text, err := config.Read(path)
	if err != nil {
		return identity1{}, fmt.Errorf("cannot read the identity, which keybridge-gateway identity makes: %w", err)
	}
	i, err := parseIdentity(text)
	if err != nil {
		return i, fmt.Errorf("%s: %w", path, err)
	}
	return i, nil
}

// CheckIdentity says what is wrong with an identity's file.
func CheckIdentity(path string) error {
	_, err := readIdentity(path)
	return err
}

// Identity returns the text of the identity in the state folder, or of a new identity if the folder has none.
func Identity(c *config.Config) (text string, isNew bool, err error) {
	_, err = os.Stat(filepath.Join(c.StateDir, databaseFile))
	if errors.Is(err, fs.ErrNotExist) {
		return newIdentity().text(), true, nil
	}
	text, err = RunCommand[string](c, "Identity", "")
	return text, false, err
}

// adoptIdentity copies the identity from identityFile into the database, unless that would void stored tickets.
func (r *registry) adoptIdentity() error {
	if r.IdentityFile == "" {
		return nil
	}
	i, err := readIdentity(r.IdentityFile)
	if err != nil || bytes.Equal(i.TLSSeed, r.db.identity.TLSSeed) && bytes.Equal(i.WireGuardKey, r.db.identity.WireGuardKey) {
		return err
	}
	if len(r.stored) > 0 {
		return fmt.Errorf("the tickets in %s are of another identity than %s, and would be void: "+
			"write theirs into that file with keybridge-gateway identity, or revoke them", r.StateDir, r.IdentityFile)
	}
	r.db.identity = i
	return put(r.db, metaBucket, map[string]identity1{identityKey: i})
}

// certificate returns a self-signed certificate. Only its key matters: tickets hold the key's fingerprint.
func (i identity1) certificate() (tls.Certificate, error) {
	key := ed25519.NewKeyFromSeed(i.TLSSeed)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC),
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return tls.Certificate{}, err
	}
	leaf, err := x509.ParseCertificate(der)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}, err
}

func newToken() secret.Value { return secret.NewValue(enrol.Key(randomKey()).String()) }

// ticketText returns the file of a ticket with this token.
func (i identity1) ticketText(c *config.Config, token secret.Value, owner config.Owner) (string, error) {
	certificate, err := i.certificate()
	if err != nil {
		return "", err
	}
	ticket := wgconf.Ticket{Endpoint: c.Endpoint, Fingerprint: enrol.Fingerprint(certificate.Leaf), Token: token}
	return ticket.Text().Reveal() + fmt.Sprintf("# keybridge ticket %s, for %s\n", enrol.TicketID(token), owner.Words()), nil
}
