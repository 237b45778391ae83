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

// CheckIdentity says what is wrong with the identity's file, or that the identity is not the configuration's.
func CheckIdentity(c *config.Config) error {
	i, err := readIdentity(c.IdentityFile)
	if err != nil {
		return err
	}
	return c.CheckFingerprint(i.fingerprint(), c.IdentityFile)
}

// StoredIdentity returns the text of the identity in the state folder, or an empty string if the folder has none.
func StoredIdentity(c *config.Config) (string, error) {
	_, err := os.Stat(filepath.Join(c.StateDir, databaseFile))
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return RunCommand[string](c, "Identity", "")
}

// NewIdentity returns the text of a new one, and its fingerprint. It refuses to make one for a configuration that has another.
func NewIdentity(c *config.Config) (text, fingerprint string, _ error) {
	hasIdentity := c.Fingerprint != ""
	for range c.Tickets {
		hasIdentity = true
	}
	if hasIdentity {
		return "", "", errors.New("this gateway has an identity already, and a new one would make all of its tickets void: " +
			"run this on a replica to get a copy, or remove the fingerprint and the tickets from the configuration to start anew")
	}
	i := newIdentity()
	return i.text(), i.fingerprint(), nil
}

// adoptIdentity copies the identity from identityFile into the database, unless that would void stored tickets.
func (r *registry) adoptIdentity() error {
	if r.IdentityFile == "" {
		return r.CheckFingerprint(r.db.identity.fingerprint(), r.StateDir)
	}
	i, err := readIdentity(r.IdentityFile)
	if err == nil {
		err = r.CheckFingerprint(i.fingerprint(), r.IdentityFile)
	}
	if err != nil || bytes.Equal(i.TLSSeed, r.db.identity.TLSSeed) && bytes.Equal(i.WireGuardKey, r.db.identity.WireGuardKey) {
		return err
	}
	if len(r.stored) > 0 {
		return fmt.Errorf("the tickets in %s belong to another identity than %s, and would stop working: "+
			"write their identity into that file with keybridge-gateway identity, or revoke them", r.StateDir, r.IdentityFile)
	}
	r.db.identity = i
	return put(r.db, metaBucket, map[string]identity1{identityKey: i})
}

// fingerprint is the public part of the identity, by which a ticket names its gateway.
func (i identity1) fingerprint() string {
	publicKey, _ := x509.MarshalPKIXPublicKey(ed25519.NewKeyFromSeed(i.TLSSeed).Public()) // It knows this type of key.
	return enrol.Fingerprint(&x509.Certificate{RawSubjectPublicKeyInfo: publicKey})
}

// certificate returns a self-signed certificate. Only its key matters: tickets hold the key's fingerprint.
func (i identity1) certificate() (tls.Certificate, error) {
	key := ed25519.NewKeyFromSeed(i.TLSSeed)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC),
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}

func newToken() secret.Value { return secret.NewValue(enrol.Key(randomKey()).String()) }

// ticketText returns the file of a ticket with this token.
func ticketText(endpoint wgconf.Endpoint, fingerprint string, token secret.Value, owner config.Owner) string {
	ticket := wgconf.Ticket{Endpoint: endpoint, Fingerprint: fingerprint, Token: token}
	return ticket.Text().Reveal() + fmt.Sprintf("# keybridge ticket %s, for %s\n", enrol.TicketID(token), owner.Words())
}
