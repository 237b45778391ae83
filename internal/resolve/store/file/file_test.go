package file_test

import (
	"errors"
	"fmt"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/store"
	"github.com/keybridge-cni/keybridge/internal/resolve/store/file"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

func TestFetch(t *testing.T) {
	const volume = "mkdir ..2026; printf text >..2026/$f; ln -s ..2026 ..data; ln -s ..data/$f $f"
	tests := []struct {
		name string
		// layout is a shell script, run in <store>/team. A file "outside" lies beside the store.
		layout string
		code   fault.Code
		// says is in the error or the warning, or else is the one field's name.
		says string
		gone bool
	}{
		{name: "file", layout: "printf text >vpn.conf", says: "wireguard"},
		{name: "folder", layout: "mkdir -p vpn/sub; printf text >vpn/token; touch vpn/.token.swp", says: "token"},
		{name: "volume of files", layout: "f=vpn.conf; " + volume, says: "wireguard"},
		{name: "volume of fields", layout: "mkdir -m 1777 vpn; cd vpn; f=wg0.conf; " + volume, says: "wg0.conf"},
		{name: "others can read", layout: "printf text >vpn.conf; chmod 640 vpn.conf", says: "others can read"},
		{name: "group can write", layout: "touch vpn.conf; chmod 620 vpn.conf", code: 102, says: "others can write"},
		{name: "all can write a field", layout: "mkdir vpn; touch vpn/a; chmod 602 vpn/a", code: 102, says: "others can write"},
		{name: "all can write the folder", layout: "touch vpn.conf; chmod 777 ..", code: 102, says: "others can write the folder"},
		{name: "relative link out", layout: "ln -s ../../outside vpn.conf", code: 100, says: "stay inside"},
		{name: "absolute link out", layout: `ln -s "$PWD/../../outside" vpn.conf`, code: 100, says: "stay inside"},
		{name: "folder linked out", layout: "ln -s ../.. vpn", code: 100, says: "stay inside"},
		{name: "field linked out", layout: "mkdir vpn; ln -s ../../../outside vpn/a", code: 100, says: "stay inside"},
		{name: "link loop", layout: "ln -s vpn.conf vpn.conf", code: 100, says: "cannot read"},
		{name: "named pipe", layout: "mkfifo vpn.conf", code: 102, says: "not a regular file"},
		{name: "file and folder", layout: "touch vpn.conf; mkdir vpn", code: 102, says: "remove one"},
		{name: "too large", layout: "truncate -s 20G vpn.conf", code: 102, says: "over the limit"},
		{name: "too many servers", layout: "mkdir vpn; cd vpn; touch $(seq -f %g.conf 10001)", code: 102, says: "limit of 10000"},
		{name: "litter", says: "a.conf", layout: "mkdir -p vpn/__MACOSX vpn/pictures; cd vpn; printf text >a.conf; truncate -s 20G guide.pdf; " +
			"touch README __MACOSX/a.conf ._a.conf $(seq -f pictures/%g.png 260); chmod 666 README; mkfifo pipe; ln -s /etc etc"},
		{name: "in folders", layout: "mkdir -p vpn/se/sto; printf text >vpn/se/sto/1.CONF", says: "se/sto/1.CONF"},
		{name: "a backup that others can write", layout: "mkdir -p vpn/old; cd vpn; printf text | tee a.conf >old/a.conf; chmod 666 old/*", says: "a.conf"},
		{name: "a name in Latin-1", layout: `mkdir vpn; printf text >vpn/$(printf 'S\343o').conf`, says: `S\xe3o.conf`},
		{name: "volume with a folder", says: "se/1.conf",
			layout: "mkdir -p vpn/..2026/se; cd vpn; printf text >..2026/se/1.conf; ln -s ..2026 ..data; ln -s ..data/se se"},
		{name: "no suffix", layout: "touch vpn", code: 101, says: "ends in .conf"},
		{name: "deleted", layout: ":", code: 101, says: "team/vpn.conf", gone: true},
		{name: "no store", layout: "cd ../..; rm -r store", code: 101, says: "store.dir"},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			cmd := exec.Command("sh", "-ec", "umask 077; printf text >outside; mkdir -p store/team; cd store/team; "+tt.layout)
			cmd.Dir = t.TempDir()
			require.NoError(t, cmd.Run())
			s := file.New(strictjson.Parse(fmt.Appendf(nil, `{"dir":%q}`, cmd.Dir+"/store"), "store"), "wireguard", "token", "a")

			item, err := s.Fetch(t.Context(), store.Ref{Identity: identity.Identity{Namespace: "team"}, Name: "vpn"})
			assert.Equal(t, tt.gone, errors.Is(err, store.ErrGone))
			if tt.code != 0 {
				require.ErrorContains(t, err, tt.says)
				assert.Equal(t, tt.code, fault.CodeOf(err))
				return
			}
			require.NoError(t, err)
			require.Len(t, item.Secret.Names(), 1)
			value, _ := item.Secret.Field(item.Secret.Names()[0])
			assert.Equal(t, "text", value.Reveal())
			assert.Contains(t, append(item.Warnings, item.Secret.Names()...)[0], tt.says)
		})
	}
}
