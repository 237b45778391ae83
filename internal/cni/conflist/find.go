package conflist

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
)

// Folders returns those of the usual folders of conflists that exist.
func Folders() []string {
	return slices.DeleteFunc([]string{os.Getenv("NETCONFPATH"), "/etc/cni/net.d", "/opt/cni/config"}, func(path string) bool {
		_, err := os.Stat(path)
		return err != nil
	})
}

// PluginFolders returns $CNI_PATH, this program's own folder, and those where distributions keep plugins.
func PluginFolders() []string {
	self, _ := os.Executable()
	usual := []string{
		filepath.Dir(self), "/opt/cni/bin", "/usr/local/lib/cni", "/usr/local/libexec/cni", "/usr/lib/cni", "/usr/libexec/cni",
	}
	return append(filepath.SplitList(os.Getenv("CNI_PATH")), usual...)
}

// Files lists the networks' files in a folder, in the order in which a runtime reads them.
func Files(folder string) ([]string, error) {
	files, err := libcni.ConfFiles(folder, []string{".conflist", ".conf", ".json"})
	slices.Sort(files)
	return files, err
}

// Find returns the file that is named, or else that of the network with this name. Of several it takes
// the first that calls keybridge.
func Find(name string) (string, error) {
	info, err := os.Stat(name)
	if err == nil && !info.IsDir() || strings.ContainsRune(name, '/') {
		return name, nil
	}
	err = fmt.Errorf("there is no file or network %.200q: "+
		"give a conflist's path, or the name of one in $NETCONFPATH, /etc/cni/net.d or /opt/cni/config", name)
	for _, folder := range Folders() {
		files, _ := Files(folder) // What cannot be read cannot be the one.
		for _, path := range files {
			data, _ := ReadFile(path)
			list, _ := Plugins(data, folder)
			if list == nil || list.Name != name {
				continue
			}
			if slices.ContainsFunc(list.Plugins, isKeybridge) {
				return path, nil
			}
			err = fmt.Errorf("%s: %w", path, ErrNoEntry)
		}
	}
	return "", err
}
