package main

import (
	"fmt"
	"syscall"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// archives times ADD with a provider's whole archive. Its memory is the plugin's, or its delegate's if that is more.
func archives(p *lab.Program) {
	const servers = 5000
	r := newRival(p, withTunnel)
	shared := r.Gateway.NewClient()
	for i := range servers {
		name := fmt.Sprintf("/%02d/%04d.conf", i%50, i)
		r.WriteFile("secrets/default/one-key"+name, shared.File())
		own := *shared
		own.Key[1], own.Key[2] = byte(i), byte(i>>8)
		r.WriteFile("secrets/default/many-keys"+name, own.File())
	}
	var times, peaks samples
	for range 10 {
		for _, secret := range []string{"one-key", "many-keys"} {
			w := r.Workload("KEYBRIDGE_SECRET=" + secret)
			add := r.network.Command("ADD", w)
			quiesce()
			times.add(secret, milliseconds(func() {
				_, err := r.Call(add)
				require.NoError(p, err)
			}))
			peaks.add(secret, float64(add.ProcessState.SysUsage().(*syscall.Rusage).Maxrss)/1024)
			r.del(w)
			w.Destroy()
		}
	}
	times.print(fmt.Sprintf("ms for ADD with %d servers (goal: under 500)", servers))
	peaks.print("MiB at its peak (goal: under 100)")
}
