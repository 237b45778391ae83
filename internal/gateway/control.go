package gateway

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/rpc"
	"net/rpc/jsonrpc"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/keybridge-cni/keybridge/internal/gateway/config"
	"github.com/keybridge-cni/keybridge/internal/spec"
)

// This file brings an operator's command to whichever process has the database open.

const commandTimeout = time.Minute

// withSocket gives f a path to the control socket that is short enough for a socket's address, however long stateDir is.
func withSocket(stateDir string, f func(path string) error) error {
	dir, err := os.Open(stateDir)
	if err != nil {
		return err
	}
	defer dir.Close()
	return f(filepath.Join("/proc/self/fd", fmt.Sprint(dir.Fd()), "control.sock"))
}

func (g *Gateway) listenForCommands() (listener *net.UnixListener, err error) {
	err = withSocket(g.StateDir, func(path string) error {
		_ = os.Remove(path) // This process has the database, so a dead process has left the socket.
		// The socket has its mode from the start, whatever the folder's is.
		defer syscall.Umask(syscall.Umask(0o077))
		listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: path})
		if err == nil {
			listener.SetUnlinkOnClose(false)
		}
		return err
	})
	return listener, err
}

func (g *Gateway) serveCommands(listener net.Listener) error {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go g.answer(conn)
	}
}

func (g *Gateway) answer(conn net.Conn) {
	server := rpc.NewServer()
	_ = server.Register(Commands{g}) // It fails only for a type without such methods.
	server.ServeCodec(jsonrpc.NewServerCodec(conn))
}

// RunCommand runs one of [Commands] in the running gateway, or else here.
func RunCommand[R any](c *config.Config, command, argument string) (reply R, err error) {
	var conn net.Conn
	for deadline := time.Now().Add(commandTimeout); conn == nil; {
		err := withSocket(c.StateDir, func(path string) (err error) {
			conn, err = net.Dial("unix", path)
			return err
		})
		if err == nil {
			break
		}
		g, err := open(c, slog.New(slog.DiscardHandler), 100*time.Millisecond)
		if err == nil {
			defer g.db.Close()
			g.describeDevice(spec.EngineKernel) // Only the kernel's link can be there without a gateway.
			var other net.Conn
			conn, other = net.Pipe()
			go g.answer(other)
		} else if !errors.Is(err, errLocked) || time.Now().After(deadline) {
			return reply, err
		}
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(commandTimeout))
	err = jsonrpc.NewClient(conn).Call("Commands."+command, argument, &reply)
	return reply, err
}
