package runner

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
)

// Some programs search for an instance of theirs that is open already, and hand their work to it. If that instance is outside
// the tunnel, the work is done in clear. This file refuses the well-known ones by name. Two more measures hold
// where a script or xdg-open starts a browser: [newMozillaInstance], and the [decoy] for Chromium.

// newMozillaInstance keeps Firefox and its relatives from searching for an open instance. If that has the profile, they say so.
const newMozillaInstance = "MOZ_NEW_INSTANCE=1"

// A singleInstance is a program that has one instance for each profile.
type singleInstance struct {
	// paths matches its command and its process.
	paths *regexp.Regexp
	// profileFlags choose another profile than the usual one. The first is the one that an error advises.
	profileFlags []string
}

var mozillaFlags = []string{"--profile", "-profile", "-P", "-p"}

var singleInstances = []singleInstance{
	{regexp.MustCompile(`(^|/)firefox(-esr|-bin)?$`), mozillaFlags},
	{regexp.MustCompile(`(^|/)thunderbird(-bin)?$`), mozillaFlags},
	{regexp.MustCompile(`(^|/)chromium(-browser)?(/chrome)?$`), []string{"--user-data-dir", "--temp-profile"}},
	{regexp.MustCompile(`(^|/)qbittorrent(-nox)?$`), []string{"--profile", "--configuration"}},
	{regexp.MustCompile(`(^|/)transmission-(gtk|qt)$`), []string{"--config-dir", "-g"}},
	{regexp.MustCompile(`(^|/)tmux$`), []string{"-L", "-S"}},
}

// profileOf returns the flags of a command line that choose a profile, with their values.
func (s singleInstance) profileOf(argv []string) (profile []string) {
	for i, arg := range argv {
		flag, value, hasValue := strings.Cut(arg, "=")
		if !hasValue && i+1 < len(argv) {
			value = argv[i+1]
		}
		if slices.Contains(s.profileFlags, flag) {
			profile = append(profile, flag, filepath.Clean(value))
		}
	}
	return profile
}

// takesOver reports whether a process with the command line open would do the work of a new one.
func (s singleInstance) takesOver(open, argv []string) bool {
	if len(open) == 1 {
		open = strings.Fields(open[0]) // Chromium joins its arguments.
	}
	isHelper := slices.ContainsFunc(open, func(arg string) bool { return arg == "-contentproc" || strings.HasPrefix(arg, "--type=") })
	return len(open) > 0 && s.paths.MatchString(open[0]) && !isHelper && slices.Equal(s.profileOf(open), s.profileOf(argv))
}

// checkInstances refuses a program that its user has open outside the tunnel.
func (c *confined) checkInstances() error {
	target, _ := filepath.EvalSymlinks(c.cmd.Path) // That finds the browser behind x-www-browser.
	i := slices.IndexFunc(singleInstances, func(s singleInstance) bool {
		return s.paths.MatchString(c.cmd.Path) || s.paths.MatchString(target)
	})
	if i < 0 {
		return nil
	}
	program := singleInstances[i]
	inside := c.ns.Processes()
	all, _ := procfs.AllProcs() // Without /proc there would be no namespace.
	for _, p := range all {
		open, _ := p.CmdLine() // It may have ended.
		if slices.Contains(inside, p.PID) || !program.takesOver(open, c.cmd.Args) {
			continue
		}
		if status, err := p.NewStatus(); err == nil && status.UIDs[0] == uint64(c.uid()) {
			return errOpenOutside(fmt.Sprintf("%s (process %d)", status.Name, p.PID), program.profileFlags[0])
		}
	}
	return nil
}

func errOpenOutside(program, profileFlag string) error {
	return fmt.Errorf("%s is open outside the tunnel, and would do the new one's work in clear: "+
		"close it first, or start a separate one with its flag %s", program, profileFlag)
}
