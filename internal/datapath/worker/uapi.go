package worker

import (
	"bufio"
	"cmp"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"go4.org/netipx"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// This file speaks WireGuard's cross-platform protocol. wgctrl does too, but only to sockets
// in /var/run/wireguard, where every workload's wg0 would be one name.

// Configure changes the device. A given port and the mark are fixed at the start, because a worker without
// privileges cannot mark a new socket.
func (w Worker) Configure(c wgtypes.Config) error { return w.set(encodeConfig(c)) }

func encodeConfig(c wgtypes.Config) string {
	var request strings.Builder
	put := func(key string, value any) { fmt.Fprintf(&request, "%s=%v\n", key, value) }
	if c.PrivateKey != nil {
		put("private_key", hex.EncodeToString(c.PrivateKey[:]))
	}
	for _, peer := range c.Peers {
		put("public_key", hex.EncodeToString(peer.PublicKey[:]))
		if peer.Remove {
			put("remove", true)
		}
		if peer.PresharedKey != nil {
			put("preshared_key", hex.EncodeToString(peer.PresharedKey[:]))
		}
		if peer.Endpoint != nil {
			put("endpoint", peer.Endpoint)
		}
		if peer.PersistentKeepaliveInterval != nil {
			put("persistent_keepalive_interval", int(peer.PersistentKeepaliveInterval.Seconds()))
		}
		if peer.ReplaceAllowedIPs {
			put("replace_allowed_ips", true)
		}
		for _, prefix := range peer.AllowedIPs {
			put("allowed_ip", &prefix)
		}
	}
	return request.String()
}

// EndSessions expires the key pairs of a device that has this key. The protocol has no verb for that, so the request
// says what has that effect on any WireGuard device: another key, and then its own. The worker never sets the other.
func (w Worker) EndSessions(key wgtypes.Key) error {
	other := key
	other[1] ^= 1
	return w.set(fmt.Sprintf("private_key=%x\nprivate_key=%x\n", other[:], key[:]))
}

// ChangePort moves the socket to another random port.
func (w Worker) ChangePort() error { return w.set("listen_port=0\n") }

func (w Worker) set(lines string) error { return w.ask("set=1\n"+lines, func(string, string) {}) }

// Ping finds out whether the worker answers, with a request that changes nothing and carries no key.
func (w Worker) Ping() error { return w.Configure(wgtypes.Config{}) }

// Device reads the device's configuration and counters.
func (w Worker) Device() (*wgtypes.Device, error) {
	d := &wgtypes.Device{Type: wgtypes.Userspace}
	return d, w.ask("get=1\n", func(key, value string) { readLine(d, key, value) })
}

func readLine(d *wgtypes.Device, key, value string) {
	number, _ := strconv.ParseInt(value, 10, 64)
	switch key {
	case "private_key":
		d.PrivateKey = hexKey(value)
		d.PublicKey = d.PrivateKey.PublicKey()
	case "listen_port":
		d.ListenPort = int(number)
	case "fwmark":
		d.FirewallMark = int(number)
	case "public_key":
		d.Peers = append(d.Peers, wgtypes.Peer{PublicKey: hexKey(value)})
	default:
		if len(d.Peers) > 0 {
			readPeerLine(&d.Peers[len(d.Peers)-1], key, value, number)
		}
	}
}

func readPeerLine(peer *wgtypes.Peer, key, value string, number int64) {
	switch key {
	case "preshared_key":
		peer.PresharedKey = hexKey(value)
	case "endpoint":
		if endpoint, err := netip.ParseAddrPort(value); err == nil {
			peer.Endpoint = net.UDPAddrFromAddrPort(endpoint)
		}
	case "allowed_ip":
		if prefix, err := netip.ParsePrefix(value); err == nil {
			peer.AllowedIPs = append(peer.AllowedIPs, *netipx.PrefixIPNet(prefix))
		}
	case "persistent_keepalive_interval":
		peer.PersistentKeepaliveInterval = time.Duration(number) * time.Second
	case "last_handshake_time_sec":
		if number != 0 {
			peer.LastHandshakeTime = time.Unix(number, 0)
		}
	case "last_handshake_time_nsec":
		if number != 0 {
			peer.LastHandshakeTime = peer.LastHandshakeTime.Add(time.Duration(number))
		}
	case "rx_bytes":
		peer.ReceiveBytes = number
	case "tx_bytes":
		peer.TransmitBytes = number
	}
}

func hexKey(text string) (key wgtypes.Key) {
	data, _ := hex.DecodeString(text)
	copy(key[:], data)
	return key
}

// ask sends one request and hands each line of the answer to read.
func (w Worker) ask(request string, read func(key, value string)) error {
	if w.frozen.Load() {
		return fmt.Errorf("the worker does not answer: %w", os.ErrDeadlineExceeded)
	}
	answerTimeout := cmp.Or(w.Timeout, 5*time.Second)
	err := w.withSocketPath(func(path string) error {
		conn, err := net.DialTimeout("unix", path, answerTimeout)
		if err != nil {
			return err
		}
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(answerTimeout))
		if _, err := io.WriteString(conn, request+"\n"); err != nil {
			return err
		}
		lines := bufio.NewScanner(conn)
		for lines.Scan() {
			key, value, _ := strings.Cut(lines.Text(), "=")
			switch {
			case key != "errno":
				read(key, value)
			case value == "0":
				return nil
			default:
				return fmt.Errorf("errno %.8s", value)
			}
		}
		return errors.Join(io.ErrUnexpectedEOF, lines.Err())
	})
	w.frozen.Store(errors.Is(err, os.ErrDeadlineExceeded))
	if err != nil {
		return fmt.Errorf("the worker does not answer: %w", err)
	}
	return nil
}
