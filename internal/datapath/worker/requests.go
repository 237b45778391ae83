package worker

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"strings"

	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// This file is the worker's side of uapi.go.

// handle answers one request. It applies none that is incomplete.
func (p *process) handle(client net.Conn) {
	defer client.Close()
	var request strings.Builder
	for lines := bufio.NewReader(client); !strings.HasSuffix(request.String(), "\n\n"); {
		line, err := lines.ReadString('\n')
		if err != nil {
			return
		}
		request.WriteString(line)
	}
	var err error
	if changes, isSet := strings.CutPrefix(request.String(), "set=1\n"); isSet {
		err = p.set(changes)
	} else {
		err = p.device.IpcGetOperation(client)
	}
	var errno int64
	if refusal, ok := errors.AsType[*device.IPCError](err); ok {
		errno = refusal.ErrorCode()
	}
	fmt.Fprintf(client, "errno=%d\n\n", errno)
}

// set applies the lines of a request. Of several private keys only the last counts.
func (p *process) set(request string) error {
	p.setting.Lock()
	defer p.setting.Unlock()
	var privateKey *wgtypes.Key
	var named []device.NoisePublicKey
	var rest strings.Builder
	for line := range strings.Lines(request) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		switch name {
		case "private_key":
			privateKey = new(hexKey(value))
			continue
		case "public_key":
			named = append(named, device.NoisePublicKey(hexKey(value)))
		}
		rest.WriteString(line)
	}
	if privateKey != nil {
		if err := p.setPrivateKey(*privateKey); err != nil {
			return err
		}
	}
	err := p.device.IpcSet(rest.String())
	for _, key := range named {
		if peer := p.device.LookupPeer(key); peer != nil {
			p.peers.Store(key, peer)
		} else {
			p.peers.Delete(key)
		}
	}
	return err
}

// setPrivateKey ends all sessions, also if the device has that key already.
//
// wireguard-go deadlocks if it gets a key while it checks a handshake's response: the one locks the key and then the
// handshake, and the other locks them the other way round. So each handshake under way is given up first, which waits
// for its check, and no response is let in until the key is set.
func (p *process) setPrivateKey(key wgtypes.Key) error {
	// wireguard-go would remove such a peer with the key locked, and wait for the peer's timers, which need the key.
	p.device.RemovePeer(device.NoisePublicKey(key.PublicKey()))
	p.socket.paused.Lock()
	defer p.socket.paused.Unlock()
	p.eachPeer((*device.Peer).ExpireCurrentKeypairs)
	return p.device.IpcSet(encodeConfig(wgtypes.Config{PrivateKey: &key}))
}

func (p *process) eachPeer(f func(*device.Peer)) {
	for _, peer := range p.peers.Range {
		f(peer.(*device.Peer))
	}
}
