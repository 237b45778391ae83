package probe

import (
	"bytes"
	"crypto/cipher"
	"crypto/ecdh"
	"crypto/rand"
	"errors"
	"slices"

	"golang.org/x/crypto/blake2s"
	"golang.org/x/crypto/chacha20poly1305"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tai64n"
)

// This file is the initiator's half of WireGuard's handshake, as section 5.4 of its paper gives it. It derives no
// session. wireguard-go has it only inside a device, which would confirm one, and so draw the server's traffic.

var errBadKey = errors.New("the server's key cannot be used")

// Keys is what a handshake with one server takes.
type Keys struct {
	Private, Peer, Preshared [32]byte
}

// An initiator has what all handshakes with one server share.
type initiator struct {
	own       *ecdh.PrivateKey
	peer      *ecdh.PublicKey
	preshared [32]byte
	// shared is the product of both static keys.
	shared []byte
	// cookies is nil until a server under load has sent one.
	cookies *device.CookieGenerator
}

func newInitiator(keys Keys) (*initiator, error) {
	own, ownErr := ecdh.X25519().NewPrivateKey(keys.Private[:])
	peer, peerErr := ecdh.X25519().NewPublicKey(keys.Peer[:])
	if ownErr != nil || peerErr != nil {
		return nil, errBadKey
	}
	shared, err := own.ECDH(peer)
	if err != nil {
		return nil, errBadKey
	}
	return &initiator{own: own, peer: peer, preshared: keys.Preshared, shared: shared}, nil
}

// A handshake is one that has been begun.
type handshake struct {
	index       [4]byte
	ephemeral   *ecdh.PrivateKey
	chain, hash [blake2s.Size]byte
	// A generator can open only the cookie for its last message, and on a long path others follow before that comes.
	cookies *device.CookieGenerator
}

func (h *handshake) mixHash(data []byte) { h.hash = blake2s.Sum256(slices.Concat(h.hash[:], data)) }
func (h *handshake) mixKey(data []byte)  { device.KDF1(&h.chain, h.chain[:], data) }

// seal encrypts a field under a key that it derives from secret.
func (h *handshake) seal(secret, field []byte) []byte {
	var key [blake2s.Size]byte
	device.KDF2(&h.chain, &key, h.chain[:], secret)
	sealed := aead(key).Seal(nil, device.ZeroNonce[:], field, h.hash[:])
	h.mixHash(sealed)
	return sealed
}

func aead(key [blake2s.Size]byte) cipher.AEAD {
	aead, _ := chacha20poly1305.New(key[:]) // The key has the right size.
	return aead
}

// begin returns a new handshake, and its first message.
func (i *initiator) begin() (*handshake, []byte, error) {
	ephemeral, err := ecdh.X25519().GenerateKey(rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	secret, err := ephemeral.ECDH(i.peer)
	if err != nil {
		return nil, nil, errBadKey
	}
	h := &handshake{ephemeral: ephemeral, chain: device.InitialChainKey, hash: device.InitialHash, cookies: i.cookies}
	if h.cookies == nil {
		h.cookies = new(device.CookieGenerator)
		h.cookies.Init([32]byte(i.peer.Bytes()))
	}
	_, _ = rand.Read(h.index[:]) // It cannot fail.
	public := ephemeral.PublicKey().Bytes()
	h.mixHash(i.peer.Bytes())
	h.mixKey(public)
	h.mixHash(public)
	static := h.seal(secret, i.own.PublicKey().Bytes())
	now := tai64n.Now()
	timestamp := h.seal(i.shared, now[:])

	message := make([]byte, device.MessageInitiationSize)
	copy(message, slices.Concat([]byte{device.MessageInitiationType, 0, 0, 0}, h.index[:], public, static, timestamp))
	h.cookies.AddMacs(message)
	return h, message, nil
}

// accepts reports whether a message is the server's authentic reply to a handshake.
func (i *initiator) accepts(h handshake, message []byte) bool {
	if len(message) != device.MessageResponseSize || message[0] != device.MessageResponseType || !bytes.Equal(message[8:12], h.index[:]) {
		return false
	}
	public, empty := message[12:44], message[44:60]
	theirs, err := ecdh.X25519().NewPublicKey(public)
	if err != nil {
		return false
	}
	h.mixHash(public)
	h.mixKey(public)
	for _, ours := range []*ecdh.PrivateKey{h.ephemeral, i.own} {
		secret, err := ours.ECDH(theirs)
		if err != nil {
			return false
		}
		h.mixKey(secret)
	}
	var tau, key [blake2s.Size]byte
	device.KDF3(&h.chain, &tau, &key, h.chain[:], i.preshared[:])
	h.mixHash(tau[:])
	_, err = aead(key).Open(nil, device.ZeroNonce[:], empty, h.hash[:])
	return err == nil
}

// takeCookie reports whether a message is the first cookie, in reply to a handshake. A server under load
// answers only the handshakes that carry one.
func (i *initiator) takeCookie(h *handshake, message []byte) bool {
	if i.cookies != nil || len(message) != device.MessageCookieReplySize || message[0] != device.MessageCookieReplyType {
		return false
	}
	var reply device.MessageCookieReply
	copy(reply.Nonce[:], message[8:32])
	copy(reply.Cookie[:], message[32:])
	if !h.cookies.ConsumeReply(&reply) {
		return false
	}
	i.cookies = h.cookies
	return true
}
