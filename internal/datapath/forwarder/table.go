package forwarder

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file is how a running forwarder learns of a change. It keeps one file open, so that is rewritten in place:
//
//	a header of one length: the tunnel's servers, perhaps the word "keep", and the digest of the rest
//	the gateway's names, as JSON

const (
	tableFile  = "forwarder.servers"
	headerSize = 2048
	keepWord   = "keep"
	digestWord = "names="
)

// A Table is what a forwarder does with the names that are in none of its zones.
type Table struct {
	// Names are answered by the forwarder itself.
	Names []spec.Name
	// KeepsResolver sends each other query to the resolver that it was meant for. Otherwise it goes to Servers.
	KeepsResolver bool
	Servers       []netip.Addr
}

// writeTo writes the header last, so that a reader who sees a new digest finds the new names.
func (t Table) writeTo(file *os.File) error {
	names, _ := json.Marshal(t.Names) // They always have a JSON form.
	if _, err := file.WriteAt(names, headerSize); err != nil {
		return err
	}
	words := []string{strings.Trim(fmt.Sprint(t.Servers), "[]"), digestWord + datapath.Digest([]string{string(names)})}
	if t.KeepsResolver {
		words = append(words, keepWord)
	}
	_, err := file.WriteAt(fmt.Appendf(nil, "%-*s", headerSize, strings.Join(words, " ")), 0)
	return err
}

// A tableReader reads the header for each query, and the names only when they have changed.
type tableReader struct {
	file  *os.File
	names atomic.Pointer[nameIndex]
}

type nameIndex struct {
	digest    string
	addresses map[string][]netip.Addr
}

// A view is the table at one moment. names is nil if they have never been read whole.
type view struct {
	names         *nameIndex
	keepsResolver bool
	servers       []netip.AddrPort
}

func (r *tableReader) read() (v view) {
	var header [headerSize]byte
	n, _ := r.file.ReadAt(header[:], 0) // Before it is written there is nothing.
	for word := range strings.FieldsSeq(string(header[:n])) {
		addr, _ := netip.ParseAddr(word)
		digest, isDigest := strings.CutPrefix(word, digestWord)
		switch {
		case addr.IsValid():
			v.servers = append(v.servers, netip.AddrPortFrom(addr, 53))
		case word == keepWord:
			v.keepsResolver = true
		case isDigest:
			v.names = r.readNames(digest)
		}
	}
	return v
}

// readNames keeps the names that it has while the file is half written.
func (r *tableReader) readNames(digest string) *nameIndex {
	known := r.names.Load()
	if known != nil && known.digest == digest {
		return known
	}
	var text json.RawMessage
	var names []spec.Name
	_ = json.NewDecoder(io.NewSectionReader(r.file, headerSize, math.MaxInt32)).Decode(&text) // Then its digest differs.
	if datapath.Digest([]string{string(text)}) != digest || json.Unmarshal(text, &names) != nil {
		return known
	}
	index := &nameIndex{digest, map[string][]netip.Addr{}}
	for _, name := range names {
		index.addresses[name.Domain] = name.Addresses
	}
	r.names.Store(index)
	return index
}
