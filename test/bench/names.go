package main

import (
	"fmt"
	"net/http"
	"regexp"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

const namesResolver = "203.0.113.53"

// byName sets destinations by name beside those by CIDR.
func byName(p *lab.Program) {
	r := newRival(p, withTunnel)
	r.Internet.Configure("lo", namesResolver+"/32")
	resolver := r.Internet.NameServer(namesResolver, 53)
	resolver.Know("partner.example", lab.Inside4)
	throughputByName(r, resolver)
	enrolmentsWithNames(r.Lab)
}

func gatewayWith(l *lab.Lab, profiles JSON) *lab.TicketGateway {
	return gatewayOnDisk(l, JSON{"resolvers": []string{namesResolver}, "nameSubnets": []string{"11.0.0.0/8"}, "profiles": profiles})
}

func throughputByName(r *rival, resolver *lab.NameServer) {
	const name = "api.partner.example"
	g := gatewayWith(r.Lab, JSON{"billing": JSON{"destinations": []string{name, lab.Inside4 + "/32"}}})
	r.Store("ticket", g.Ticket("billing"))
	w := r.Chain(keybridge(r.Lab, lab.Listed(g))).Attach("KEYBRIDGE_SECRET=ticket")
	listed := w.AddressOf(lab.Call{Addr: namesResolver}, name, lab.Inside4)
	w.AwaitAnswer(lab.Call{Addr: listed})
	var s samples
	for range *rounds * 2 / 5 {
		s.add("to a CIDR", transfer(r, 1, w.Host, r.Internet, lab.Inside4))
		s.add("to a name", transferTo(r, 1, w.Host, r.Internet, lab.Inside4, listed))
	}
	s.print("Mbit/s")
	s.ratio("to a name", "to a CIDR", "0.97 or more")

	const other = "203.0.113.11"
	r.Internet.Configure("lo", other+"/32")
	r.Internet.Serve(other, lab.Port)
	var moves samples
	for i := range 20 {
		want := []string{other, lab.Inside4}[i%2]
		time.Sleep(time.Duration(i) * 37 * time.Millisecond)
		resolver.Know("partner.example", want)
		moves.add("a changed answer with a TTL of 0 (goal: 1000 or less)", milliseconds(func() {
			for w.AwaitAnswer(lab.Call{Addr: listed}).Server != want {
				time.Sleep(5 * time.Millisecond)
			}
		}))
	}
	moves.print("ms")
}

// enrolmentsWithNames has 1,000 names with a TTL of a minute, in one profile and in twenty.
func enrolmentsWithNames(l *lab.Lab) {
	const leases, names = 10_000, 1000
	l.Internet.Configure("lo", "203.0.113.54/32")
	l.Internet.NameServer("203.0.113.54", 53).KnowFor("partner.example", lab.Inside4, 60)
	layouts := []struct {
		title           string
		profiles, names int
	}{{"no names", 20, 0}, {"50 names in each profile", 20, names}, {"1000 names in one profile", 1, names}}
	var s samples
	next := 0
	var enrolments []func()
	for _, layout := range layouts {
		profiles := JSON{}
		for i := range layout.profiles {
			destinations := []string{lab.Inside4 + "/32"}
			for n := i; n < layout.names; n += layout.profiles {
				destinations = append(destinations, fmt.Sprintf("n%d.partner.example:443", n))
			}
			profiles[fmt.Sprint("p", i)] = JSON{"destinations": destinations}
		}
		g := gatewayOnDisk(l, JSON{"resolvers": []string{"203.0.113.54"}, "nameSubnets": []string{"11.0.0.0/8"}, "profiles": profiles})
		token := lab.TokenOf(l, g.Ticket("p0"))
		enrol := func(from *lab.Host) {
			next++
			body, _ := lab.Enrolment(next)
			for status := 0; status != http.StatusOK; status, _ = g.Request(from, token, body) {
				continue // A source may connect only so often.
			}
		}
		for i := range leases {
			enrol([]*lab.Host{l.Internet, l.Gateway.Host}[i%2])
		}
		metrics := g.Get("http://127.0.0.1:9764/metrics")
		require.Len(l, regexp.MustCompile(`name_stale.* 0\n`).FindAllString(metrics, -1), layout.names)
		require.NotContains(l, g.Log(), "msg=restored")
		enrolments = append(enrolments, func() { enrol(l.Node) })
	}
	for range *rounds {
		for i, layout := range layouts {
			quiesce()
			s.add(layout.title, milliseconds(enrolments[i]))
		}
	}
	s.print("ms")
	for _, layout := range layouts[1:] {
		s.ratio(layout.title, layouts[0].title, "1.2 or less")
	}
}
