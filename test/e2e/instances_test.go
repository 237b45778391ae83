//go:build e2e

package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// withAndWithoutRoot are the two ways in which the desktop's user calls keybridgectl.
var withAndWithoutRoot = []string{"sudo keybridgectl", "keybridgectl"}

// A site records who has asked for each page.
type site struct{ callers sync.Map }

func (d *desktop) startSite() *site {
	s := new(site)
	var listener net.Listener
	d.Internet.Must(func() (err error) { listener, err = net.Listen("tcp", lab.Inside4+":8000"); return err })
	server := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		caller, _, _ := net.SplitHostPort(r.RemoteAddr)
		s.callers.Store(r.URL.Path, caller)
	})}
	go func() { _ = server.Serve(listener) }()
	d.t.Cleanup(func() { _ = server.Close() })
	return s
}

func (s *site) url(page string) string { return " http://" + lab.Inside4 + ":8000" + page }

func (s *site) awaitCaller(l *lab.Lab, page string) (caller any) {
	l.Eventually("a browser asks for "+page, func() (ok bool) {
		caller, ok = s.callers.Load(page)
		return ok
	})
	return caller
}

// open runs a script until the test ends, or until stop.
func (d *desktop) open(script string) (stop func()) {
	cmd := d.shell(script)
	d.Node.Start(cmd)
	stop = sync.OnceFunc(func() {
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM)
		_ = cmd.Wait()
	})
	d.t.Cleanup(stop)
	return stop
}

// refused requires that a script ends with the code of a program that has not run, and says why.
func (d *desktop) refused(script, pattern string) {
	d.t.Helper()
	output, err := d.try(script)
	var exit *exec.ExitError
	if assert.ErrorAs(d.t, err, &exit, "%s: %s", script, output) {
		assert.Equal(d.t, 125, exit.ExitCode(), "%s: %s", script, output)
	}
	assert.Regexp(d.t, pattern, output, script)
}

func TestRunHandsNoWindowToAnOpenChromium(t *testing.T) {
	d := newDesktop(t)
	d.allowSudo()
	s := d.startSite()
	// This is the whole browser without a screen. With --headless it would hand nothing over.
	const flags = " --ozone-platform=headless --no-sandbox --disable-gpu --no-first-run --disable-component-update --disable-sync --password-store=basic"
	const chromium = "chromium" + flags
	d.configure("open", "#!/bin/sh\nexec "+chromium+` "$@"`)
	d.do("chmod +x open; mkfifo later")

	// This shell is in the tunnel before the browser is opened.
	_, stopShell := d.start("exec keybridgectl run provider.conf -- sh -c 'read -r url <later; sleep 2; ./open $url; echo ended with $?; exec sleep 600'")
	d.open("exec " + chromium + s.url("/usual"))
	require.Equal(t, lab.Node4, s.awaitCaller(d.Lab, "/usual"))
	d.do("echo" + s.url("/secret") + " >later")
	d.Eventually("the shell goes on", func() bool { return strings.Contains(d.Printed(), "ended with") })
	assert.Regexp(t, `(?s)chromium is open outside the tunnel.*ended with 137`, d.Printed())
	stopShell(syscall.SIGTERM)

	for _, ctl := range withAndWithoutRoot {
		run := ctl + " run provider.conf -- "
		d.refused(run+chromium+s.url("/secret"), `chromium \(process \d+\) is open outside the tunnel.*close it first`)
		d.refused(run+"./open"+s.url("/secret"), `chromium is open outside the tunnel.*close it first`)
	}

	// With a profile of its own it runs, and takes over the work of another in the same tunnel.
	own := chromium + " --user-data-dir=own"
	name, stop := d.start("exec keybridgectl run provider.conf -- " + own + s.url("/own"))
	assert.Equal(t, d.first.Endpoint, s.awaitCaller(d.Lab, "/own"))
	d.do(fmt.Sprintf("keybridgectl exec %s -- %s%s", name, own, s.url("/second")))
	assert.Equal(t, d.first.Endpoint, s.awaitCaller(d.Lab, "/second"))
	stop(syscall.SIGTERM)

	d.do(chromium + s.url("/control"))
	assert.Equal(t, lab.Node4, s.awaitCaller(d.Lab, "/control"), "the open browser is unharmed, and takes work over")
	caller, _ := s.callers.Load("/secret")
	assert.Nil(t, caller)
}

func TestRunHandsNoTorrentToAnOpenQBittorrent(t *testing.T) {
	d := newDesktop(t)
	d.allowSudo()
	d.configureQBittorrent()
	d.open("exec qbittorrent-nox")
	d.Eventually("it is open", func() bool { return strings.Contains(d.Node.Get("http://127.0.0.1:8080"), "qBittorrent") })
	const magnet = "magnet:?xt=urn:btih:0123456789012345678901234567890123456789"
	for _, ctl := range withAndWithoutRoot {
		d.refused(ctl+" run provider.conf -- qbittorrent-nox "+magnet, `qbittorrent-nox \(process \d+\) is open outside the tunnel`)
	}
	const torrents = "curl -sS --interface 127.0.0.2 http://127.0.0.1:8080/api/v2/torrents/info"
	assert.Equal(t, "[]", d.do(torrents))
	d.do("qbittorrent-nox " + magnet)
	d.Eventually("the control is handed over", func() bool { return strings.Contains(d.do(torrents), "0123456789") })
}

// The lab has no Firefox, so a copy of sh bears its name.
func TestRunRefusesAFirefoxThatIsOpen(t *testing.T) {
	d := newDesktop(t)
	d.allowSudo()
	d.do("cp /bin/sh .local/bin/firefox-esr; ln -s firefox-esr .local/bin/x-www-browser")
	closeIt := d.open("exec firefox-esr -c 'touch is-open; sleep 600; true'")
	d.do("until [ -e is-open ]; do sleep 0.1; done")
	for _, ctl := range withAndWithoutRoot {
		run := ctl + " run provider.conf -- "
		d.refused(run+"firefox-esr -c true", `firefox-esr \(process \d+\) is open outside the tunnel.*--profile`)
		d.refused(run+"x-www-browser -c true", "is open outside the tunnel")
		assert.Equal(t, "1\n", d.do(run+"firefox-esr -c 'echo $MOZ_NEW_INSTANCE' --profile own"))
	}
	d.do("sudo keybridgectl run provider.conf --user root -- .local/bin/firefox-esr -c true") // It is another user's.
	closeIt()
	d.do("keybridgectl run provider.conf -- firefox-esr -c true")
}
