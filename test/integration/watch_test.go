package integration

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

func TestTunnelFollowsItsFileWithoutAResync(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	w := l.Network().Attach(vpn)
	folder := l.Path("secrets", "default")
	path := folder + "/vpn.conf"
	must := func(err error) { t.Helper(); require.NoError(t, err) }
	write := func(name string) string { return l.WriteFile("secrets/default/"+name, client.File()) }
	swap := func(link, target string) {
		must(os.Symlink(target, folder+"/.link"))
		must(os.Rename(folder+"/.link", folder+"/"+link))
	}
	for _, way := range []struct {
		name  string
		store func()
	}{
		{"while no agent runs", func() { write("vpn.conf"); startAgent(l, "--interval", "1000h") }},
		{"in place", func() { write("vpn.conf") }},
		{"by a rename", func() { must(os.Rename(write(".new"), path)) }},
		{"as a Kubernetes volume", func() { write("..1/vpn.conf"); swap("..data", "..1"); swap("vpn.conf", "..data/vpn.conf") }},
		{"by its swapped link", func() { write("..2/vpn.conf"); swap("..data", "..2") }},
		{"behind that link", func() { write("..2/vpn.conf") }},
		{"in a folder that is mounted later", func() {
			must(unix.Mount("tmpfs", folder, "tmpfs", 0, "mode=700"))
			t.Cleanup(func() { _ = unix.Unmount(folder, unix.MNT_DETACH) })
			write("vpn.conf")
		}},
		{"in that folder", func() { write("vpn.conf") }},
		{"as a folder of servers", func() { must(os.Remove(path)); write("vpn/a.conf") }},
		{"as another of its files", func() { write("vpn/.new"); must(os.Rename(folder+"/vpn/.new", folder+"/vpn/a.conf")) }},
	} {
		client.Rekey()
		way.store()
		l.Eventually("a key is applied that is stored "+way.name, func() bool {
			return recordOf(l, w).Tunnel().Server().PublicKey == client.Key.PublicKey().String()
		})
		w.AwaitSeenAs(lab.Inside4, client.Addr4)
	}

	must(os.RemoveAll(folder + "/vpn"))
	awaitFlags(l, w, "cut")
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Inside4})
	write("vpn.conf")
	w.AwaitSeenAs(lab.Inside4, client.Addr4)
	assert.Zero(t, l.InClear())
}

func TestTunnelWaitsForAFileThatIsStillBeingWritten(t *testing.T) {
	l := newLab(t)
	client := l.Secret("vpn")
	startAgent(l, "--interval", "1000h")
	w := l.Network().Attach(vpn)
	split(client)
	// What has come so far is a whole file, and gives the internet up.
	file, err := os.OpenFile(l.Path("secrets", "default", "vpn.conf"), os.O_WRONLY|os.O_TRUNC, 0)
	require.NoError(t, err)
	_, err = file.WriteString(client.File())
	require.NoError(t, err)
	l.Eventually("the agent has seen it", func() bool { return strings.Contains(l.Printed(), "is still being written") })
	assert.Contains(t, l.Ctl(1, "sync"), "is still being written")
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Outside4))
	require.NoError(t, file.Close())
	awaitFlags(l, w, "narrowed")
	l.RequireUnreached(w.Host, lab.Call{Addr: lab.Outside4})
}
