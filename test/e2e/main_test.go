//go:build e2e

// Package e2e tests keybridge with the programs that scripts/install-e2e.sh installs, as root.
// A missing program fails a test; nothing is skipped. The network is drawn in package lab.
package e2e

import (
	"errors"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

type JSON = lab.JSON

const vpn = "KEYBRIDGE_SECRET=vpn"

var debian = lab.Debian

func TestMain(m *testing.M) {
	if name := os.Getenv("LOOK_UP"); name != "" {
		lookUpAsGo(name)
		return
	}
	lab.Enter()
	err := errors.Join(
		os.Setenv("PATH", filepath.Join(lab.Root, ".build", "e2e", "bin")+":"+debian+"/usr/bin:"+debian+"/usr/sbin:"+os.Getenv("PATH")),
		// Runtimes keep caches and locks here, whatever they are told.
		unix.Mount("tmpfs", "/var/lib", "tmpfs", 0, ""), unix.Mount("tmpfs", "/dev/shm", "tmpfs", 0, ""),
	)
	if err != nil {
		log.Fatal(err)
	}
	os.Exit(m.Run())
}

// command fails the test if the program is not installed.
func command(t require.TestingT, name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	require.NoError(t, cmd.Err, "run scripts/install-e2e.sh")
	return cmd
}

// run runs a program on a host, and returns what it printed.
func run(t require.TestingT, h *lab.Host, name string, args ...string) string {
	output, err := h.Run(command(t, name, args...))
	require.NoError(t, err, "%s %v: %s", name, args, output)
	return output
}

// startServer runs a program on the node until the test ends. A failed test shows the end of its log.
func startServer(t testing.TB, l *lab.Lab, name string, args ...string) *exec.Cmd {
	t.Helper()
	return startOn(t, l, l.Node, name, args...)
}

func startOn(t testing.TB, l *lab.Lab, h *lab.Host, name string, args ...string) *exec.Cmd {
	t.Helper()
	require.NoError(t, os.MkdirAll(l.Path("servers"), 0o755))
	output, err := os.CreateTemp(l.Path("servers"), filepath.Base(name)+"-*.log")
	require.NoError(t, err)
	t.Cleanup(func() {
		if text, _ := os.ReadFile(output.Name()); t.Failed() {
			t.Logf("%s:\n%s", output.Name(), text[max(0, len(text)-3000):])
		}
		_ = output.Close()
	})
	cmd := command(t, name, args...)
	cmd.Stdout, cmd.Stderr = output, output
	h.Start(cmd)
	return cmd
}

func startAgent(t testing.TB, l *lab.Lab) *exec.Cmd {
	t.Helper()
	return startServer(t, l, lab.Bin+"/keybridgectl", "agent", "--interval", "1000h", "--state-dir", l.Path("state"))
}

// cli is a server's command line client, run on the node as its operator.
type cli struct {
	lab  *lab.Lab
	name string
	env  []string
}

// try returns the standard output, or after a failure the standard error too.
func (c cli) try(args ...string) (string, error) {
	var stdout, stderr strings.Builder
	cmd := command(c.lab, c.name, args...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append([]string{"HOME=" + c.lab.Path("servers")}, c.env...), &stdout, &stderr
	if err := c.lab.Node.Do(cmd.Run); err != nil {
		return stdout.String() + stderr.String(), err
	}
	return strings.TrimSpace(stdout.String()), nil
}

func (c cli) do(args ...string) string {
	c.lab.Helper()
	output, err := c.try(args...)
	// A webhook on an emulated machine can miss the API server's deadline, and then nothing has been stored.
	for tries := 5; err != nil && tries > 0 && strings.Contains(output, "failed calling webhook"); tries-- {
		time.Sleep(2 * time.Second)
		output, err = c.try(args...)
	}
	require.NoError(c.lab, err, "%s %v: %s", c.name, args, output)
	return output
}

// await repeats a command until it succeeds.
func (c cli) await(args ...string) {
	c.lab.Helper()
	for deadline := time.Now().Add(lab.Timeout); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		if _, err := c.try(args...); err == nil {
			return
		}
	}
	c.do(args...)
}

// useDefaultPaths gives the test an /etc of its own, and leads the default state folder into the lab.
func useDefaultPaths(t testing.TB, l *lab.Lab) {
	t.Helper()
	require.NoError(t, lab.OverlayEtc(l.Path("servers", "etc")))
	t.Cleanup(func() { _, _ = unix.Unmount("/etc", unix.MNT_DETACH), os.Remove("/run/keybridge") })
	require.NoError(t, unix.Mount("", "/run", "", unix.MS_SHARED|unix.MS_REC, ""))
	run(t, l.Node, "sh", "-ec", `rm -rf /run/keybridge; mkdir -p "$0" /run/netns; ln -s "$0" /run/keybridge`, l.Path("state"))
}
