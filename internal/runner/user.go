package runner

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"strings"
	"syscall"
)

// setUser has cmd run as USER[:GROUP], or else as whoever has called sudo or doas.
func setUser(cmd *exec.Cmd, text string) error {
	if text == "" && os.Getenv("SUDO_UID") != "" {
		text = os.Getenv("SUDO_UID") + ":" + os.Getenv("SUDO_GID")
	}
	name, group, _ := strings.Cut(cmp.Or(text, os.Getenv("DOAS_USER")), ":")
	if name == "" {
		return nil
	}
	u, err := user.Lookup(name)
	if err != nil {
		u, err = user.LookupId(name)
	}
	// A directory's users are not in /etc/passwd, and go by their numbers.
	if err != nil {
		u = &user.User{Uid: name, Gid: name}
	} else {
		cmd.Env = append(os.Environ(), "HOME="+u.HomeDir, "USER="+u.Username, "LOGNAME="+u.Username)
	}
	if g, err := user.LookupGroup(group); err == nil {
		group = g.Gid
	}
	others, _ := u.GroupIds() // A user without a name has none.
	var ids []uint32
	for _, id := range append([]string{u.Uid, cmp.Or(group, u.Gid)}, others...) {
		number, err := strconv.ParseUint(id, 10, 32)
		if err != nil {
			return fmt.Errorf("there is no user or group %.64q in /etc: give its number", id)
		}
		ids = append(ids, uint32(number))
	}
	cmd.SysProcAttr.Credential = &syscall.Credential{Uid: ids[0], Gid: ids[1], Groups: ids[2:]}
	return nil
}
