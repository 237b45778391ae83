package state

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"os"
	"path/filepath"
)

const (
	seedFile = ".seed"
	seedSize = sha256.Size
)

// LeaseID returns the id of an attachment's lease at one gateway. It is the same until the state folder
// is emptied, so a repeated or killed ADD takes no second address. Nobody without the folder can guess
// it, and it opens nothing without a ticket.
func (d Dir) LeaseID(ctx context.Context, key Key, gateway string) (string, error) {
	seed, err := d.seed(ctx)
	if err != nil {
		return "", err
	}
	mac := hmac.New(sha256.New, seed)
	mac.Write([]byte(gateway + " " + key.String()))
	return hex.EncodeToString(mac.Sum(nil)), nil
}

// seed returns the node's seed, and makes it first if need be.
func (d Dir) seed(ctx context.Context) (seed []byte, err error) {
	path := filepath.Join(string(d), seedFile)
	seed, _ = os.ReadFile(path)
	if len(seed) == seedSize {
		return seed, nil
	}
	err = d.WithNetwork(ctx, keysFolder, func() error {
		seed, _ = os.ReadFile(path) // Another call may have been first.
		if len(seed) == seedSize {
			return nil
		}
		seed = make([]byte, seedSize)
		_, _ = rand.Read(seed) // It cannot fail.
		return unwritable(os.WriteFile(path, seed, 0o600))
	})
	return seed, err
}
