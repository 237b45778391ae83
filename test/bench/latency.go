package main

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// quiesce lets the kernel finish taking the last namespace apart, which holds the locks that the
// next call needs.
func quiesce() { time.Sleep(60 * time.Millisecond) }

// A rival is a network on a node of its own, with one workload that stays. The bridge and the
// rules per network are then there, as on any node in use.
type rival struct {
	*lab.Lab
	name    string
	network *lab.Network
	args    []string
	wgQuick bool
}

func ipv4Bridge(l *lab.Lab, overrides ...JSON) JSON {
	ipam := JSON{"ipam": JSON{"type": "host-local", "dataDir": l.Path("leases"), "subnet": "10.88.0.0/16"}}
	return l.Bridge(append(overrides, ipam)...)
}

// sharedKeys lets one file serve all the workloads whose ADD is timed.
var sharedKeys = JSON{"engine": lab.Engine, "refuseSharedKey": false}

func keybridge(l *lab.Lab, overrides ...JSON) JSON {
	return l.Plugin(append([]JSON{{"delegate": ipv4Bridge(l), "logLevel": "error", "tunnel": sharedKeys}}, overrides...)...)
}

func newRival(p *lab.Program, name string) *rival {
	r := &rival{Lab: lab.New(p), name: name, wgQuick: name == withWgQuick}
	r.Secret("vpn")
	switch name {
	case bare:
		r.network = r.Chain(ipv4Bridge(r.Lab))
	case withIPMasq, withWgQuick:
		r.network = r.Chain(ipv4Bridge(r.Lab, JSON{"ipMasq": true}))
	case withTunnel:
		r.args = []string{vpn}
		fallthrough
	default:
		r.network = r.Chain(keybridge(r.Lab))
	}
	r.network.Attach()
	return r
}

const (
	bare        = "bridge"
	withIPMasq  = "bridge, ipMasq"
	withWgQuick = "bridge, ipMasq, wg-quick"
	noSecret    = "keybridge, no secret"
	withTunnel  = "keybridge, tunnel"
)

func (r *rival) add(w *lab.Workload) {
	r.network.MustAdd(w)
	r.quick("up", w)
}

func (r *rival) del(w *lab.Workload) {
	r.quick("down", w)
	require.NoError(r, r.network.Del(w))
}

// quick runs wg-quick in the workload. It takes the kernel's WireGuard where there is one.
func (r *rival) quick(verb string, w *lab.Workload) {
	if !r.wgQuick {
		return
	}
	cmd := exec.Command("wg-quick", verb, r.Path("secrets", "default", "vpn.conf"))
	cmd.Env = append(os.Environ(), "PATH="+lab.Tools+":"+os.Getenv("PATH"))
	require.NoError(r, w.Do(cmd.Run), "wg-quick %s", verb)
}

// crowd attaches n more workloads, each with a secret of its own.
func (r *rival) crowd(n int) {
	for range n {
		w := r.Workload("KEYBRIDGE_SECRET={workload}")
		// The bridge floods these to every port, which would be most of what is measured.
		w.Sysctl("ipv6/conf/default/router_solicitations", "0")
		r.Secret(w.ContainerID)
		r.add(w)
	}
}

func latency(p *lab.Program) {
	var rivals []*rival
	for _, name := range []string{bare, withIPMasq, withWgQuick, noSecret, withTunnel} {
		rivals = append(rivals, newRival(p, name))
	}
	var s samples
	for range *rounds {
		for _, r := range rivals {
			w := r.Workload(r.args...)
			quiesce()
			s.add("ADD "+r.name, milliseconds(func() { r.add(w) }))
			quiesce()
			s.add("DEL "+r.name, milliseconds(func() { r.del(w) }))
			require.Empty(p, r.Workers())
			w.Destroy()
		}
	}
	s.print("ms")
	s.ratio("ADD "+withWgQuick, "ADD "+withTunnel, "about 4")
	s.ratio("ADD "+withTunnel, "ADD "+withIPMasq, "1 or less")
	s.ratio("DEL "+withTunnel, "DEL "+withIPMasq, "1 or less")
	s.ratio("ADD "+noSecret, "ADD "+bare, "1.7 or less")
}

func burst(p *lab.Program) {
	var s samples
	rivals := []*rival{newRival(p, withIPMasq), newRival(p, withTunnel)}
	for range 3 {
		for _, r := range rivals {
			var workloads []*lab.Workload
			for range 100 {
				workloads = append(workloads, r.Workload(r.args...))
			}
			s.add(r.name, milliseconds(func() {
				require.NoError(p, lab.Each(workloads, func(w *lab.Workload) error { _, err := r.network.Add(w); return err }))
			}))
			require.NoError(p, lab.Each(workloads, r.network.Del))
			for _, w := range workloads {
				w.Destroy()
			}
			time.Sleep(time.Second)
		}
	}
	s.print("ms for 100 ADDs at once")
}

// crowded takes keybridge's own share of ADD for its time less the bare bridge's on the same
// node, since host-local reads every lease.
func crowded(p *lab.Program) {
	var s, kernel samples
	nodes := map[int]*rival{}
	for _, n := range []int{10, *crowd} {
		r := newRival(p, withTunnel)
		r.crowd(n - 1)
		nodes[n] = r
	}
	time.Sleep(12 * time.Second)
	// A new interface announces itself over IPv6 in its first milliseconds, and the kernel floods
	// that to every port. By then a bare bridge has ended, but keybridge still runs.
	variants := map[string]string{"": "0", ", no IPv6": "1"}
	for range *rounds {
		for variant, disabled := range variants {
			for n, r := range nodes {
				var took [2]float64
				for i, network := range []*lab.Network{r.Chain(ipv4Bridge(r.Lab)), r.network} {
					w := r.Workload("IgnoreUnknown=1", vpn)
					w.Sysctl("ipv6/conf/default/disable_ipv6", disabled)
					quiesce()
					before := softirq()
					took[i] = milliseconds(func() { network.MustAdd(w) })
					kernel.add(fmt.Sprint([]string{"bridge", "keybridge"}[i], " at ", n, variant), softirq()-before)
					require.NoError(p, network.Del(w))
					w.Destroy()
				}
				s.add(fmt.Sprint("bridge at ", n, variant), took[0])
				s.add(fmt.Sprint("keybridge at ", n, variant), took[1])
				s.add(fmt.Sprint("own share at ", n, variant), took[1]-took[0])
			}
		}
	}
	slices.Sort(s.names)
	s.print("ms")
	for _, name := range slices.Sorted(slices.Values(kernel.names)) {
		fmt.Printf("%4.1f ms of softirq during an ADD, on average: %s\n", kernel.mean(name), name)
	}
	for variant := range variants {
		s.ratio(fmt.Sprint("own share at ", *crowd, variant), "own share at 10"+variant, "1.2 or less")
	}
	if workers := nodes[*crowd].Workers(); len(workers) > 0 {
		fmt.Printf("%.1f MiB of private memory in an idle worker among %d\n", lab.Memory(workers[0], "RssAnon"), len(workers))
	}
}
