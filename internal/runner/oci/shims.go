package oci

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
)

// A shim is the process that an engine leaves beside a container: podman's conmon, or containerd-shim.
// Through those, containers are found without asking any engine, wherever it keeps its files.
type shim struct {
	bundle, pidFile string
	runtime         string
	// These are only known to conmon. engine is the path of podman.
	id, name, engine string
}

func shims() (found []shim) {
	processes, _ := procfs.AllProcs() // Without /proc there is no container either.
	for _, p := range processes {
		// It may have ended.
		name, _ := p.Comm()
		switch name {
		case "conmon":
			args, _ := p.CmdLine()
			if slices.Contains(args, "-e") {
				continue // It is an exec's.
			}
			found = append(found, shim{
				bundle: Option(args, "b", "bundle"), pidFile: Option(args, "p", "container-pidfile"), runtime: Option(args, "r", "runtime"),
				id: Option(args, "c", "cid"), name: Option(args, "n", "name"), engine: Option(args, "exit-command"),
			})
		case "containerd-shim":
			dir, _ := p.Cwd()
			runtime, _ := os.ReadFile(filepath.Join(dir, "runtime"))
			found = append(found, shim{bundle: dir, pidFile: filepath.Join(dir, "init.pid"), runtime: string(runtime)})
		}
	}
	return found
}

// shimOf returns zero where there is none.
func shimOf(bundleDir string) shim {
	for _, m := range shims() {
		if m.bundle == bundleDir {
			return m
		}
	}
	return shim{}
}

// pid returns that of the container's first process, or zero.
func (m shim) pid() int {
	text, _ := os.ReadFile(m.pidFile)
	pid, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return pid
}

// engineIsAtLeast is false where podman does not report its version.
func (m shim) engineIsAtLeast(wantMajor, wantMinor int) bool {
	output, _ := exec.Command(m.engine, "--version").Output()
	_, version, _ := bytes.Cut(output, []byte("version "))
	var major, minor int
	_, _ = fmt.Sscanf(string(version), "%d.%d", &major, &minor)
	return major > wantMajor || major == wantMajor && minor >= wantMinor
}
