// Package state keeps one record for each attachment, and the locks that order the calls on it.
//
//	<stateDir>/<network>/                            locked briefly to add or remove an attachment
//	<stateDir>/<network>/<container id>:<ifname>/    locked for the length of a call
//	    record.json
//	    key                                          names the attachment's folder in .keys
//	    helpers.lock                                 held by whatever a call has started
//	    worker.lock, worker.sock                     the userspace engine's
//	<stateDir>/.keys/<public key's hash>/<owner>     finds a key that is used twice
package state

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"syscall"
	"time"

	current "github.com/containernetworking/cni/pkg/types/100"

	"github.com/keybridge-cni/keybridge/internal/config"
	"github.com/keybridge-cni/keybridge/internal/delegate"
	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/plan"
	"github.com/keybridge-cni/keybridge/internal/sandbox"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/store"
)

// Format is the version of the record's layout. Every later release must read this one.
const Format = 1

const recordFile = "record.json"

// Key names an attachment, as CNI does.
type Key struct {
	Network     string `json:"network"`
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifname"`
}

func (k Key) String() string { return k.Network + "/" + k.ContainerID + ":" + k.IfName }

// Owner is the mark on what belongs to the attachment inside a namespace.
func (k Key) Owner() string { return OwnerPrefix + digest(k.String()) }

// OwnerPrefix starts every [Key.Owner].
const OwnerPrefix = "keybridge-"

func digest(text string) string {
	sum := sha256.Sum256([]byte(text))
	return hex.EncodeToString(sum[:12])
}

// Phase says how far an attachment has come.
type Phase string

// The phases.
const (
	Adding    Phase = "adding"
	Ready     Phase = "ready"
	Releasing Phase = "releasing"
)

// Record holds what it takes to check, mend and remove an attachment. It holds no secret.
type Record struct {
	Format int `json:"format"`
	Key
	Phase Phase `json:"phase"`
	// Added is when the last ADD ended.
	Added time.Time `json:"added,omitzero"`

	NetNS   string     `json:"netns"`
	NetNSID sandbox.ID `json:"netnsID"`

	CNIPath  string         `json:"cniPath"`
	Delegate *delegate.Call `json:"delegate,omitempty"`
	// Result is the delegate's own.
	Result *current.Result `json:"result,omitempty"`
	// FailedReleases counts the DELs that the delegate has failed.
	FailedReleases int `json:"failedReleases,omitempty"`
	// Masquerade holds the subnets that the node translates for this attachment.
	Masquerade []netip.Prefix `json:"masquerade,omitempty"`

	Settings settings.Merged `json:"settings,omitempty"`
	Secret   *Secret         `json:"secret,omitempty"`
	Engine   config.Engine   `json:"engine,omitempty"`
	Tunnel   *plan.Tunnel    `json:"tunnel,omitempty"`
	// Cut is set while the secret is gone from its store.
	Cut bool `json:"cut,omitempty"`
	// Rotations counts the changes of a private or preshared key that sync has made.
	Rotations int `json:"rotations,omitempty"`
}

// Secret says where an attachment's secret came from.
type Secret struct {
	store.Ref
	Version string `json:"version"`
	// Lookup is for [config.ParseLookup].
	Lookup json.RawMessage `json:"lookup"`
}

// Load reads an attachment's record, which needs no lock. It returns nil when there is none.
func (d Dir) Load(key Key) (*Record, error) {
	path := filepath.Join(d.Path(key), recordFile)
	data, err := os.ReadFile(path)
	if absent(err) {
		return nil, nil
	} else if err != nil {
		return nil, fault.New(fault.IO, "cannot read the state record: %w", err)
	}
	var r Record
	err = json.Unmarshal(data, &r)
	switch {
	case r.Format > Format:
		return nil, fault.New(fault.IO, "the state record %q has format %d, from a later keybridge: upgrade, or DEL the attachment", path, r.Format)
	case err != nil || !r.whole(key):
		return nil, fault.New(fault.IO, "the state record %q is damaged: DEL the attachment, then ADD it again", path)
	}
	return &r, nil
}

func (r *Record) whole(key Key) bool {
	return r.Format == Format && r.Key == key && r.NetNS != "" &&
		(r.Delegate == nil || r.Delegate.Config != nil) && (r.Tunnel == nil || r.Secret != nil)
}

// Save replaces the record in one step. There is no fsync: what a power cut would lose
// describes namespaces that it has ended.
func (e *Entry) Save(r *Record) error {
	r.Format = Format
	data, err := json.Marshal(r)
	if err != nil {
		return fmt.Errorf("cannot encode the state record: %w", err)
	}
	path := filepath.Join(e.Path, recordFile)
	if err = os.WriteFile(path+".new", data, 0o600); err == nil {
		err = os.Rename(path+".new", path)
	}
	return unwritable(err)
}

func unwritable(err error) error {
	if err == nil {
		return nil
	}
	return fault.New(fault.IO, "cannot write the state folder: make room, make it writable, or change stateDir: %w", err)
}

// absent reports whether err says that a path cannot exist.
func absent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.ENAMETOOLONG)
}
