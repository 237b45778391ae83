// Demo shows keybridge's main job in throwaway namespaces. With -shell it leaves a prompt there.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// The workload's namespace, and the program that calls a server from it.
const (
	workloadPath = "/run/netns/web"
	callName     = "call-server"
)

type demo struct {
	*lab.Lab
	workload *lab.Host
	client   *lab.Client
}

func main() {
	p, d := new(lab.Program), new(demo)
	if filepath.Base(os.Args[0]) == callName {
		callServer(lab.HostAt(p, append(os.Args, workloadPath)[1]))
		return
	}
	shell := flag.Bool("shell", false, "leave a prompt in the lab")
	flag.Parse()
	lab.Enter()
	defer p.Close()
	d.Lab = lab.New(p)
	d.setUp()
	if *shell {
		d.shell()
	} else {
		d.tour()
	}
}

func callServer(from *lab.Host) {
	answer, err := from.Ask(lab.Call{Addr: lab.Inside4})
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	fmt.Printf("the server %s sees %s, over a link with MTU %d\n", answer.Server, answer.Caller, from.MTUTo(lab.Inside4))
}

func (d *demo) setUp() {
	d.client = d.Secret("vpn")
	require.NoError(d, os.MkdirAll(filepath.Dir(workloadPath), 0o755))
	d.workload = lab.NewHost(d, workloadPath)
	d.WriteFile("net.d/keybridge.conflist", strings.Replace(d.Shipped("conflist/delegating.conflist"),
		`"stateDir": "`+d.Path("state")+`"`, `"defaults": { "mtu": 1400 }`, 1))
	// The default state folder, where keybridgectl looks, is the lab's own as well.
	require.NoError(d, errors.Join(os.Mkdir(d.Path("state"), 0o700), os.Symlink(d.Path("state"), "/run/keybridge")))

	self, err := os.Executable()
	require.NoError(d, err)
	require.NoError(d, os.Symlink(self, d.Path(callName)))
	// cnitool always keeps its cache in /var/lib/cni. Inside the lab, that is a tmpfs.
	require.NoError(d, unix.Mount("tmpfs", "/var/lib", "tmpfs", 0, ""))
	for name, value := range map[string]string{
		"NETCONFPATH": d.Path("net.d"), "CNI_PATH": d.CNIPath(), "SECRETS": d.Path("secrets"),
		"PATH": strings.Join([]string{d.Dir, lab.Bin, lab.Tools, os.Getenv("PATH")}, ":"),
	} {
		require.NoError(d, os.Setenv(name, value))
	}
}

func (d *demo) shell() {
	fmt.Printf(`This shell is a node in a throwaway network, with a WireGuard gateway behind it.
The conflist is in $NETCONFPATH, and a provider's file is $SECRETS/default/vpn.conf. Try:

  CNI_ARGS=KEYBRIDGE_SECRET=vpn cnitool add keybridge %[1]s
  %[2]s
  keybridgectl list
  cnitool check keybridge %[1]s
  cnitool del keybridge %[1]s

All of it ends when you exit.
`, workloadPath, callName)
	cmd := exec.Command("sh", "-i")
	if bash, err := exec.LookPath("bash"); err == nil {
		cmd = exec.Command(bash, "--norc", "-i")
	}
	cmd.Env = append(os.Environ(), "PS1=node# ", "HISTFILE=/dev/null")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	_ = d.Node.Do(cmd.Run) // The shell's status is that of the user's last command.
}
