package worker

import (
	"strings"

	"golang.zx2c4.com/wireguard/tun"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"
)

// Embedded is a worker's device inside the calling process. It is for the gateway, whose thousands of
// peers would not fit a worker's memory limit.
type Embedded struct{ p process }

// Embed runs a device on a TUN descriptor, which it takes over, and on a fixed port.
func Embed(tunFd int, port uint16) (*Embedded, error) {
	e := new(Embedded)
	return e, e.p.startDevice(tunFd, int(port), 0)
}

// Configure is [Worker.Configure].
func (e *Embedded) Configure(c wgtypes.Config) error { return e.p.set(encodeConfig(c)) }

// Device is [Worker.Device].
func (e *Embedded) Device() (*wgtypes.Device, error) {
	d := &wgtypes.Device{Type: wgtypes.Userspace}
	text, err := e.p.device.IpcGet()
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		readLine(d, key, value)
	}
	return d, err
}

// FollowMTU makes the device read its link's again.
func (e *Embedded) FollowMTU() { e.p.link.events <- tun.EventMTUUpdate }

// Close ends the device and its link, and frees the port.
func (e *Embedded) Close() {
	e.p.device.Close()
	_ = e.p.socket.socket.Close()
	close(e.p.link.events)
}
