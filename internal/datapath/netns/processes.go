package netns

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/keybridge-cni/keybridge/internal/datapath"
)

// Processes lists the workload's. It leaves out keybridge's own daemons, and a program such as the
// agent, which has only lent one of its threads.
func (n *NS) Processes() (pids []int) {
	id := fileID(n.Path)
	entries, _ := os.ReadDir("/proc") // Without it no namespace could have been opened.
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		dir := "/proc/" + entry.Name()
		if err != nil || fileID(dir+"/ns/net") != id {
			continue
		}
		name, _ := os.ReadFile(dir + "/cmdline")
		if !bytes.HasPrefix(name, []byte(datapath.OwnerPrefix)) && !hasThreadOutside(dir, id) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func hasThreadOutside(dir, id string) bool {
	threads, _ := filepath.Glob(dir + "/task/*/ns/net")
	return slices.ContainsFunc(threads, func(path string) bool { other := fileID(path); return other != "" && other != id })
}
