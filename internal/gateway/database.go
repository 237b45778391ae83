package gateway

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"go.etcd.io/bbolt"
	berrors "go.etcd.io/bbolt/errors"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/resolve/enrol"
)

// format is the version of what is stored. Every later release must read it, so the types of this
// file never change: a new format gets types of its own, and a migration.
const format = 1

const databaseFile = "gateway.db"

// The buckets. Each maps text to JSON.
const (
	metaBucket    = "meta"
	ticketsBucket = "tickets"
	leasesBucket  = "leases"
	namesBucket   = "names"
	// identityKey is the one key of metaBucket.
	identityKey = "identity"
)

// identity1 is made at the first start. The gateway's tickets are void without it.
type identity1 struct {
	Format       int    `json:"format"`
	TLSSeed      []byte `json:"tlsSeed"`
	WireGuardKey []byte `json:"wireGuardKey"`
}

// ticket1 is stored under the ticket's id.
type ticket1 struct {
	Hash    []byte    `json:"hash"`
	Profile string    `json:"profile"`
	Issued  time.Time `json:"issued"`
}

// lease1 is stored under a hash of its profile and its id.
type lease1 struct {
	Ticket    string       `json:"ticket"`
	Slot      config.Slot  `json:"slot"`
	Addresses []netip.Addr `json:"addresses"`
	PublicKey enrol.Key    `json:"publicKey"`
	// From is the node that has last enrolled a key, at the time Enrolled.
	From     netip.Addr `json:"from"`
	Enrolled time.Time  `json:"enrolled"`
}

// storedLease adds the fields that a lease of format 1 may lack.
type storedLease struct {
	lease1
	// Profile and TicketName outlast a ticket that is no longer declared.
	Profile    string    `json:"profile,omitempty"`
	TicketName string    `json:"ticketName,omitempty"`
	Workload   workload1 `json:"workload,omitzero"`
	// Cluster is set where the ticket is a cluster's.
	Cluster string `json:"cluster,omitempty"`
	// Counter is that of the last enrolment. An enrolment that changes nothing else is not written.
	Counter enrol.Counter `json:"counter,omitempty"`
}

type workload1 struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
	ID        string `json:"id,omitempty"`
	Node      string `json:"node,omitempty"`
	Account   string `json:"account,omitempty"`
}

// name1 is stored under a destination's name, and has its last addresses.
type name1 struct {
	Addresses []netip.Addr `json:"addresses"`
}

// A value is what a bucket has under a key.
type value interface {
	identity1 | ticket1 | storedLease | name1
}

// errLocked marks a database that another process has open.
var errLocked = errors.New("another keybridge-gateway uses this stateDir")

type database struct {
	*bbolt.DB
	identity identity1
}

func openDatabase(dir string, wait time.Duration) (*database, error) {
	err := os.MkdirAll(dir, 0o700)
	d := new(database)
	if err == nil {
		d.DB, err = bbolt.Open(filepath.Join(dir, databaseFile), 0o600, &bbolt.Options{Timeout: wait})
	}
	if errors.Is(err, berrors.ErrTimeout) {
		return nil, errLocked
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open the database in %s; run as root, make room, or restore it from a backup: %w", dir, err)
	}
	if err := d.loadIdentity(dir); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *database) loadIdentity(dir string) error {
	found, err := load[identity1](d, metaBucket)
	if err != nil {
		return err
	}
	if stored, ok := found[identityKey]; ok {
		d.identity = stored
		if !stored.isWhole() {
			return fmt.Errorf("the database in %s has format %d, or is damaged: upgrade keybridge-gateway, or restore a backup",
				dir, stored.Format)
		}
		return nil
	}
	d.identity = newIdentity()
	if err := put(d, metaBucket, map[string]identity1{identityKey: d.identity}); err != nil {
		return err
	}
	folder, err := os.Open(dir) // Otherwise a power cut could take the new file's name.
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

func randomKey() []byte {
	key := make([]byte, 32)
	_, _ = rand.Read(key) // It cannot fail.
	return key
}

func load[T value](d *database, bucket string) (map[string]T, error) {
	all := map[string]T{}
	return all, d.View(func(tx *bbolt.Tx) error {
		b := tx.Bucket([]byte(bucket))
		if b == nil {
			return nil
		}
		return b.ForEach(func(key, data []byte) error {
			var value T
			if json.Unmarshal(data, &value) != nil {
				return fmt.Errorf("%s is damaged in its bucket %s: restore a backup", d.Path(), bucket)
			}
			all[string(key)] = value
			return nil
		})
	})
}

// put returns once all values are on the disk.
func put[T value](d *database, bucket string, values map[string]T) error {
	return d.update(func(tx *bbolt.Tx) error {
		b, err := tx.CreateBucketIfNotExists([]byte(bucket))
		if err != nil {
			return err
		}
		for key, value := range values {
			data, _ := json.Marshal(value) // These types always have a JSON form.
			err = errors.Join(err, b.Put([]byte(key), data))
		}
		return err
	})
}

// remove deletes keys from several buckets, all or none.
func (d *database) remove(keys map[string][]string) error {
	return d.update(func(tx *bbolt.Tx) (err error) {
		for bucket, keys := range keys {
			b := tx.Bucket([]byte(bucket))
			if b == nil {
				continue
			}
			for _, key := range keys {
				err = errors.Join(err, b.Delete([]byte(key)))
			}
		}
		return err
	})
}

// errUnwritable is all that a node learns of a failed write.
var errUnwritable = errors.New("the gateway cannot write its database: its disk is full or failing")

func (d *database) update(f func(*bbolt.Tx) error) error {
	if err := d.Update(f); err != nil {
		return fmt.Errorf("%w: %w", errUnwritable, err)
	}
	return nil
}
