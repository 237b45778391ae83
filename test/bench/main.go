// Bench measures keybridge beside its rivals in the lab. Rivals take turns within each round,
// so that the machine's moods fall on all alike. docs/performance.md has the method.
package main

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/keybridge-cni/keybridge/test/lab"
)

type JSON = lab.JSON

const vpn = "KEYBRIDGE_SECRET=vpn"

var (
	rounds    = flag.Int("rounds", 100, "rounds of each latency measure")
	crowd     = flag.Int("crowd", 1000, "attachments on the crowded node")
	idleFor   = flag.Duration("idle", 15*time.Minute, "how long the idle agent is measured; a pass comes every 5 minutes on average")
	takeovers = flag.Int("takeovers", 20, "how often a replica takes over, with conntrackd and without")
	only      = flag.String("run", "", "a regular expression for the sections to run")
)

func main() {
	flag.Parse()
	lab.Enter()
	fmt.Println("engine:", lab.Engine)
	for _, section := range []struct {
		name string
		run  func(*lab.Program)
	}{
		{"latency", latency}, {"throughput", throughput}, {"packets", packets}, {"burst", burst}, {"crowd", crowded},
		{"failover", failover}, {"staying", staying}, {"secrets", secretChanges}, {"agent", idleAgent},
		{"archive", archives}, {"dns", forwarding}, {"gateway", tickets}, {"replicas", replicas}, {"share", sharing},
		{"names", byName}, {"connections", connections},
	} {
		if regexp.MustCompile(*only).MatchString(section.name) {
			fmt.Printf("\n== %s\n", section.name)
			p := new(lab.Program)
			section.run(p)
			p.Close()
		}
	}
}

// samples holds measurements by name, in the order of their first appearance.
type samples struct {
	names  []string
	values map[string][]float64
}

func (s *samples) add(name string, value float64) {
	if s.values == nil {
		s.values = map[string][]float64{}
	}
	if s.values[name] == nil {
		s.names = append(s.names, name)
	}
	s.values[name] = append(s.values[name], value)
}

func (s *samples) quantile(name string, q float64) float64 {
	sorted := slices.Sorted(slices.Values(s.values[name]))
	return sorted[int(q*float64(len(sorted)-1)+0.5)]
}

func (s *samples) mean(name string) (mean float64) {
	for _, value := range s.values[name] {
		mean += value / float64(len(s.values[name]))
	}
	return mean
}

func (s *samples) print(unit string) {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "%s\tmedian\tp99\tn\n", unit)
	for _, name := range s.names {
		fmt.Fprintf(w, "%s\t%.1f\t%.1f\t%d\n", name, s.quantile(name, 0.5), s.quantile(name, 0.99), len(s.values[name]))
	}
	_ = w.Flush()
}

// ratio prints the quotient of two medians beside its goal.
func (s *samples) ratio(a, b, goal string) {
	fmt.Printf("%.2f  %s / %s (goal: %s)\n", s.quantile(a, 0.5)/s.quantile(b, 0.5), a, b, goal)
}

func milliseconds(f func()) float64 {
	start := time.Now()
	f()
	return float64(time.Since(start).Microseconds()) / 1000
}

// softirq returns the milliseconds that all cores have spent in softirqs, where the kernel passes
// packets on. They come in steps of ten, so only a mean of many differences says anything.
func softirq() (ms float64) {
	text, _ := os.ReadFile("/proc/stat")
	_, _ = fmt.Sscan(strings.Fields(string(text))[7], &ms)
	return 10 * ms
}
