package integration

import (
	"bufio"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const holdLockVariable = "KEYBRIDGE_TEST_HOLD_LOCK"

// With that variable, this program locks a whole file until its input ends, as the daemons of the third release do.
func init() {
	path := os.Getenv(holdLockVariable)
	if path == "" {
		return
	}
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CREAT, 0o600)
	if err == nil {
		err = unix.FcntlFlock(uintptr(fd), unix.F_SETLK, &unix.Flock_t{Type: unix.F_WRLCK})
	}
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("locked")
	_, _ = io.Copy(io.Discard, os.Stdin)
	os.Exit(0)
}

// outdateWorker gives a workload's worker the lock of an earlier release's, which another process holds for it.
func outdateWorker(l *lab.Lab, w *lab.Workload) {
	path := filepath.Join(filepath.Dir(recordPath(l, w)), "worker.lock")
	require.NoError(l, os.Remove(path))
	holder := exec.Command("/proc/self/exe")
	holder.Env = []string{holdLockVariable + "=" + path}
	_, err := holder.StdinPipe()
	require.NoError(l, err)
	output, err := holder.StdoutPipe()
	require.NoError(l, err)
	l.Node.Start(holder)
	_, err = bufio.NewReader(output).ReadString('\n')
	require.NoError(l, err)
}

func TestWorkerOfAnotherReleaseIsReplacedOnlyBySync(t *testing.T) {
	l := newLab(t)
	l.StoreServers("vpn", accountsAt(l.Gateway, l.Gateway)...)
	network := l.Network()
	w := network.Attach(vpn)
	outdateWorker(l, w)
	link, workers := w.Link("wg0").Attrs().Index, l.Workers()

	require.NoError(t, network.Check(w))
	l.Ctl(lab.AnyCode, "list")
	assert.Contains(t, l.Ctl(0, "sync", "--no-revive"), "nothing")
	assert.Contains(t, l.Ctl(0, "sync", "--no-revive", "--next", w.ContainerID), "moved to")
	restore := takeStoreDown(l)
	l.Ctl(1, "sync")
	restore()
	require.Equal(t, workers, l.Workers())

	conn, _, err := w.Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	defer conn.Close()
	assert.Contains(t, l.Ctl(0, "sync"), "link")
	assert.NotEqual(t, workers, l.Workers())
	assert.Equal(t, link, w.Link("wg0").Attrs().Index)
	lab.RequireEcho(t, conn, 1<<16)
	assert.Contains(t, l.Ctl(0, "sync"), "nothing")
	require.NoError(t, network.Check(w))
	assert.Zero(t, l.InClear())
}
