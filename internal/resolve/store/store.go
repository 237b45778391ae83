// Package store defines what keybridge asks of a place where secrets are kept. Each kind of
// store is a package below this one.
package store

import (
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/placeholder"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// Limits of one secret, but for a folder of the file store.
const (
	MaxSize = 1 << 20
	// MaxDepth is how many levels of folders a secret may have. It also ends a loop of links.
	MaxDepth  = 8
	MaxFields = 256
)

// ErrGone marks a secret that is definitely not there: the store's folder or mount answered,
// and the item is gone. Only this may revoke a running tunnel.
var ErrGone = errors.New("the secret is gone")

// Ref names one workload's secret.
type Ref struct {
	identity.Identity
	// Name has been expanded and checked.
	Name string `json:"name"`
}

// Item is a secret as a store returned it.
type Item struct {
	Secret secret.Secret
	// Version changes when the secret does, and reveals nothing of its content.
	Version string
	// Mark changes with the secret where Version may not, as when a file is copied with its time.
	Mark string
	// Folder identifies each folder above the secret, separated by spaces, in a store that has folders.
	Folder string
	// Unfinished names a file of the secret that is open for writing, if there is one.
	Unfinished string
	// Unread says why each of the [Spare] files that is missing from Secret could not be read.
	Unread map[string]error
	// Litter names the files at the top of the secret's folder that nothing asks for.
	Litter []string
	// Warnings are for the operator's log.
	Warnings []string
	// Profile is set if the item is the node's ticket, and names what that is to ask for.
	Profile string
}

// A Store fetches secrets. Making one has no side effect, and it is safe for concurrent use.
type Store interface {
	// Locate says where the secret is, in the store's own notation, without asking it.
	Locate(ref Ref) (string, error)
	Fetch(ctx context.Context, ref Ref) (Item, error)
	// Probe checks that the store answers and accepts this node's credential.
	Probe(ctx context.Context) error
	// Close gives up what a login obtained.
	Close(ctx context.Context)
}

// A Describer is a store that can give a secret's Version and Mark without reading it.
type Describer interface {
	Describe(ctx context.Context, ref Ref) (Item, error)
}

type goneError struct {
	error
	// emptyFolder identifies a folder that has nothing else in it either, as [Item.Folder] does.
	emptyFolder string
}

func (goneError) Is(target error) bool { return target == ErrGone }
func (e goneError) Unwrap() error      { return e.error }

// Gone formats an error that is [ErrGone].
func Gone(format string, args ...any) error {
	return GoneFrom("", format, args...)
}

// GoneFrom is [Gone] for a secret whose folder is empty.
func GoneFrom(emptyFolder, format string, args ...any) error {
	return goneError{fault.New(fault.Missing, format, args...), emptyFolder}
}

// IsDeleted reports whether err says that a secret has been deleted from a folder in which it was
// last seen. Another folder in that place that is empty is the mount point of a volume that is away.
func IsDeleted(err error, folder string) bool {
	gone, ok := errors.AsType[goneError](err)
	return ok && (gone.emptyFolder == "" || folder == "" || slices.Contains(strings.Fields(folder), gone.emptyFolder))
}

// ReadPath reads a store's "path" template.
func ReadPath(o *strictjson.Object, fallback string) string {
	o.RefuseEmpty("path")
	path := o.String("path", fallback)
	if err := placeholder.CheckPath(path); err != nil {
		o.Invalid("path", "%v", err)
	}
	return path
}

// NewItem wraps fields as a secret. It refuses fields that are over the limits.
func NewItem(fields map[string]string, version string) (Item, error) {
	size := 0
	for _, text := range fields {
		size += len(text)
	}
	if len(fields) > MaxFields || size > MaxSize {
		return Item{}, fault.New(fault.Unusable,
			"the secret is over the limit of %d fields or %d bytes: keep only what the network needs in it", MaxFields, MaxSize)
	}
	return Item{Secret: secret.New(fields), Version: version}, nil
}
