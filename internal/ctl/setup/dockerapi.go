package setup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// engineTimeout bounds each question to an engine. It allows for one that systemd starts on demand.
const engineTimeout = time.Minute

var errNotFound = errors.New("not found")

// dockerAPI asks the Docker of this node.
type dockerAPI struct{ socket string }

func newDockerAPI() (dockerAPI, error) {
	socket, isLocal := strings.CutPrefix(cmp.Or(os.Getenv("DOCKER_HOST"), "unix:///var/run/docker.sock"), "unix://")
	if !isLocal {
		return dockerAPI{}, errors.New("DOCKER_HOST is not a unix:// socket, and only this node's Docker can be set up: unset it")
	}
	return dockerAPI{socket}, nil
}

func (a dockerAPI) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, "unix", a.socket)
}

func (a dockerAPI) get(ctx context.Context, path string, out any) error {
	client := http.Client{Timeout: engineTimeout, Transport: &http.Transport{DialContext: a.dial, DisableKeepAlives: true}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://docker"+path, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return fmt.Errorf("dockerd does not answer: %w", err)
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		return json.NewDecoder(response.Body).Decode(out)
	case http.StatusNotFound:
		return fmt.Errorf("dockerd answers %s with: %w", path, errNotFound)
	}
	return fmt.Errorf("dockerd answers %s with %s", path, response.Status)
}

// serverPid returns the process that answers on the socket, which the kernel attaches to its reply.
// The socket's peer would not do: where systemd has made the socket, that is systemd.
func (a dockerAPI) serverPid(ctx context.Context) (int, error) {
	conn, err := a.dial(ctx, "", "")
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	socket := conn.(*net.UnixConn)
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	// If one of these fails, the reply or its sender is missing.
	_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PASSCRED, 1) })
	_ = socket.SetDeadline(time.Now().Add(engineTimeout))
	_, _ = io.WriteString(socket, "GET /_ping HTTP/1.0\r\n\r\n")
	control := make([]byte, unix.CmsgSpace(unix.SizeofUcred))
	_, size, _, _, err := socket.ReadMsgUnix(make([]byte, 1024), control)
	if err != nil {
		return 0, err
	}
	messages, _ := unix.ParseSocketControlMessage(control[:size])
	if len(messages) == 0 {
		return 0, fmt.Errorf("nothing answers on %s", a.socket)
	}
	sender, err := unix.ParseUnixCredentials(&messages[0])
	if err != nil {
		return 0, err
	}
	return int(sender.Pid), nil
}
