package probe

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"slices"
	"time"

	"github.com/flynn/noise"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tai64n"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// This file puts Noise's IKpsk2 handshake into WireGuard's messages, as section 5.4 of its paper gives them. It uses no
// session. wireguard-go has the handshake only inside a device, which would confirm a session, and so draw the server's traffic.

// Keys is what a handshake with one server takes.
type Keys struct {
	Private, Peer, Preshared [32]byte
}

// An initiation is the first message of a handshake, which waits for its reply.
type initiation struct {
	at    time.Time
	index [4]byte
	state *noise.HandshakeState
	// A generator can open only the cookie for its last message, and on a long path others follow before that comes.
	cookies *device.CookieGenerator
}

// initiate begins a handshake, and returns the message to send. cookies is nil unless the server has sent one.
func initiate(keys Keys, cookies *device.CookieGenerator) (*initiation, []byte, error) {
	public := wgtypes.Key(keys.Private).PublicKey()
	state, err := noise.NewHandshakeState(noise.Config{
		CipherSuite: noise.NewCipherSuite(noise.DH25519, noise.CipherChaChaPoly, noise.HashBLAKE2s),
		Pattern:     noise.HandshakeIK, Initiator: true, Prologue: []byte(device.WGIdentifier),
		StaticKeypair: noise.DHKey{Private: keys.Private[:], Public: public[:]}, PeerStatic: keys.Peer[:],
		PresharedKey: keys.Preshared[:], PresharedKeyPlacement: 2,
	})
	if err != nil {
		return nil, nil, err
	}
	now := tai64n.Now()
	body, _, _, err := state.WriteMessage(nil, now[:])
	if err != nil {
		return nil, nil, fmt.Errorf("the server's key cannot be used: %w", err)
	}
	if cookies == nil {
		cookies = new(device.CookieGenerator)
		cookies.Init(keys.Peer)
	}
	i := &initiation{at: time.Now(), state: state, cookies: cookies}
	_, _ = rand.Read(i.index[:]) // It cannot fail.
	message := make([]byte, device.MessageInitiationSize)
	copy(message, slices.Concat([]byte{device.MessageInitiationType, 0, 0, 0}, i.index[:], body))
	cookies.AddMacs(message)
	return i, message, nil
}

// isAnsweredBy reports whether a message is the server's authentic reply.
func (i *initiation) isAnsweredBy(message []byte) bool {
	if len(message) != device.MessageResponseSize || message[0] != device.MessageResponseType || !bytes.Equal(message[8:12], i.index[:]) {
		return false
	}
	_, _, _, err := i.state.ReadMessage(nil, message[12:60])
	return err == nil
}

// takeCookie reports whether a message is a cookie in reply. A server under load answers only the handshakes that carry one.
func (i *initiation) takeCookie(message []byte) bool {
	if len(message) != device.MessageCookieReplySize || message[0] != device.MessageCookieReplyType {
		return false
	}
	var reply device.MessageCookieReply
	copy(reply.Nonce[:], message[8:32])
	copy(reply.Cookie[:], message[32:])
	return i.cookies.ConsumeReply(&reply)
}
