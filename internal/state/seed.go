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

const seedFile = ".seed"

// LeaseID returns the id of the attachment's lease at one gateway. It is the same until the state folder
// is emptied, so a repeated or killed ADD takes no second address. Nobody without the folder can guess
// it, and it opens nothing without a ticket.
func (e *Entry) LeaseID(ctx context.Context, gateway string) (string, error) {
	path, size := filepath.Join(string(e.dir), seedFile), sha256.Size
	seed, _ := os.ReadFile(path)
	if len(seed) != size {
		if err := e.dir.WithNetwork(ctx, keysFolder, func() error {
			if seed, _ = os.ReadFile(path); len(seed) == size {
				return nil
			}
			seed = make([]byte, size)
			_, _ = rand.Read(seed) // It cannot fail.
			return unwritable(os.WriteFile(path, seed, 0o600))
		}); err != nil {
			return "", err
		}
	}
	mac := hmac.New(sha256.New, seed)
	mac.Write([]byte(gateway + " " + e.Key.String()))
	return hex.EncodeToString(mac.Sum(nil)), nil
}
