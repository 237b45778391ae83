package main

import (
	"fmt"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const share = "KEYBRIDGE_SHARE=true"

// sharing compares a member with a direct tunnel. Each kind has a node of its own.
func sharing(p *lab.Program) {
	const many = 200
	direct, second, crowded := newRival(p, withTunnel), newRival(p, withTunnel), newRival(p, withTunnel)
	first := second.Workload(vpn, share, "KEYBRIDGE_INBOUND=all")
	second.add(first)
	for range many - 1 {
		w := crowded.Workload(vpn, share)
		w.Sysctl("ipv6/conf/default/router_solicitations", "0")
		crowded.add(w)
	}
	fmt.Printf("%d processes for %d members\n", len(crowded.Workers())+len(crowded.Forwarders()), many-1)

	var s samples
	for range *rounds {
		for name, r := range map[string]*rival{"direct": direct, "the second member": second, "the 200th member": crowded} {
			w := r.Workload(vpn, fmt.Sprint("KEYBRIDGE_SHARE=", r != direct))
			quiesce()
			s.add("ADD "+name, milliseconds(func() { r.add(w) }))
			quiesce()
			s.add("DEL "+name, milliseconds(func() { r.del(w) }))
			w.Destroy()
		}
	}
	s.print("ms")
	s.ratio("ADD the second member", "ADD direct", "1 or less")
	s.ratio("ADD the 200th member", "ADD the second member", "1.5 or less")

	alone := direct.Workload(vpn, "KEYBRIDGE_INBOUND=all")
	direct.add(alone)
	var rates samples
	for range *rounds * 2 / 5 {
		rates.addTransfers("direct", direct, alone)
		rates.addTransfers("member", second, first)
	}
	rates.print("Mbit/s")
	for _, way := range []string{"1 up, ", "1 down, ", "8 up, "} {
		rates.ratio(way+"member", way+"direct", "0.9 or more")
	}
	require.Zero(p, second.InClear())
}

func (s *samples) addTransfers(name string, r *rival, w *lab.Workload) {
	s.add("1 up, "+name, transfer(r, 1, w.Host, r.Gateway.Host, lab.Gateway4))
	s.add("8 up, "+name, transfer(r, 8, w.Host, r.Gateway.Host, lab.Gateway4))
	s.add("1 down, "+name, transferTo(r, 1, r.Gateway.Host, w.Host, "0.0.0.0", w.SeenAs(lab.Gateway4)))
}
