//go:build e2e

package e2e

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"maps"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// vault is a server on the node's loopback, behind a private CA. Only the tests have its root token.
type vault struct {
	cli
	process *os.Process
}

func startVault(t testing.TB, l *lab.Lab) *vault {
	t.Helper()
	dir := l.Path("servers", "vault")
	require.NoError(t, os.MkdirAll(dir, 0o755))
	v := &vault{cli: cli{l, "vault", []string{"VAULT_ADDR=https://127.0.0.1:8200", "VAULT_CACERT=" + dir + "/vault-ca.pem", "VAULT_TOKEN=operator"}}}
	v.process = startServer(t, l, "vault", "server", "-dev", "-dev-tls", "-dev-tls-cert-dir", dir, "-dev-no-store-token", "-dev-root-token-id", "operator").Process
	v.await("kv", "metadata", "put", "secret/ready")
	ca, err := os.ReadFile(dir + "/vault-ca.pem")
	require.NoError(t, err)
	l.WriteFile("vault-ca.pem", string(ca))
	v.do("audit", "enable", "file", "file_path="+l.Path("servers", "audit.log"))

	// As docs/secrets.md has it.
	v.do("policy", "write", "keybridge-node", lab.Root+"/deploy/vault/node.policy.hcl")
	v.do("auth", "enable", "approle")
	v.do("write", "auth/approle/role/node-1", "token_policies=keybridge-node", "token_no_default_policy=true", "token_ttl=10m")
	l.WriteFile("vault.role-id", v.do("read", "-field=role_id", "auth/approle/role/node-1/role-id"))
	l.WriteFile("vault.secret-id", v.do("write", "-f", "-field=secret_id", "auth/approle/role/node-1/secret-id"))
	return v
}

func (v *vault) put(path string, client *lab.Client) *lab.Client {
	v.do("kv", "put", path, "wireguard=@"+v.lab.WriteFile("servers/upload", client.File()))
	return client
}

// requests counts what Vault's audit log has seen for a path.
func (v *vault) requests(path string) (n int) {
	log, err := os.ReadFile(v.lab.Path("servers", "audit.log"))
	require.NoError(v.lab, err)
	for line := range strings.Lines(string(log)) {
		if strings.Contains(line, `"type":"request"`) && strings.Contains(line, `"path":"`+path) {
			n++
		}
	}
	return n
}

func (v *vault) tokens() int {
	return strings.Count(v.do("list", "-format=yaml", "auth/token/accessors"), "- ")
}

func (v *vault) store(overrides ...JSON) JSON {
	store := JSON{
		"type": "vault", "address": "https://127.0.0.1:8200", "caFile": v.lab.Path("vault-ca.pem"),
		"auth": JSON{"method": "approle", "roleIDFile": v.lab.Path("vault.role-id"), "secretIDFile": v.lab.Path("vault.secret-id")},
	}
	for _, override := range overrides {
		maps.Copy(store, override)
	}
	maps.DeleteFunc(store, func(_ string, value any) bool { return value == nil })
	return JSON{"store": store}
}

// jwtLogin has Vault trust a new key, and returns the auth object for a token signed with it.
func (v *vault) jwtLogin() JSON {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(v.lab, err)
	der, err := x509.MarshalPKIXPublicKey(public)
	require.NoError(v.lab, err)
	v.do("auth", "enable", "-path=nodes", "jwt")
	v.do("write", "auth/nodes/config", "jwt_supported_algs=EdDSA", "jwt_validation_pubkeys="+string(pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})))
	v.do("write", "auth/nodes/role/node", "role_type=jwt", "user_claim=sub", "bound_audiences=vault", "token_policies=keybridge-node")
	encode := base64.RawURLEncoding.EncodeToString
	signed := encode([]byte(`{"alg":"EdDSA"}`)) + "." + encode([]byte(lab.Encode(JSON{"sub": "node", "aud": "vault", "nbf": time.Now().Unix(), "exp": time.Now().Add(time.Hour).Unix()})))
	path := v.lab.WriteFile("jwt", signed+"."+encode(ed25519.Sign(private, []byte(signed))))
	return JSON{"method": "jwt", "mount": "nodes", "role": "node", "jwtFile": path}
}

func TestVaultLoginsAndEngines(t *testing.T) {
	l := lab.New(t)
	v := startVault(t, l)
	v.do("secrets", "enable", "-path=old", "-version=1", "kv")
	v.do("secrets", "enable", "-path=kv", "-version=2", "kv")
	v.do("policy", "write", "wide", l.WriteFile("servers/wide.hcl", `path "old/*" { capabilities = ["read"] } path "kv/data/database/wg" { capabilities = ["read"] }`))
	token := JSON{"method": "token", "tokenFile": l.WriteFile("token", v.do("token", "create", "-field=token", "-policy=wide")+"\n")}
	v.await("kv", "metadata", "put", "kv/ready")
	tests := []struct {
		name, path string
		store      JSON
	}{
		{"AppRole", "secret/keybridge/default/vpn", nil},
		{"JWT", "secret/keybridge/default/vpn", JSON{"auth": v.jwtLogin(), "kvVersion": 2}},
		{"token, KV v1", "old/keybridge/default/vpn", JSON{"auth": token, "mount": "old/"}},
		{"KV v1, configured", "old/keybridge/default/vpn", JSON{"auth": token, "mount": "old", "kvVersion": 1}},
		{"a fixed path", "kv/database/wg", JSON{"auth": token, "mount": "kv", "path": "database/wg"}},
	}
	tokens := v.tokens()
	for _, tt := range tests {
		client, w := v.put(tt.path, l.Gateway.NewClient()), l.Workload(vpn)
		cmd := l.Network(v.store(tt.store)).Command("ADD", w)
		// The runtime's environment is not keybridge's configuration.
		cmd.Env = append(cmd.Env, "VAULT_ADDR=http://127.0.0.1:1", "VAULT_TOKEN=other", "VAULT_NAMESPACE=other", "VAULT_CACERT=/absent", "HTTPS_PROXY=http://127.0.0.1:1")
		_, err := l.Call(cmd)
		require.NoError(t, err, tt.name)
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4), tt.name)
	}
	assert.Equal(t, tokens, v.tokens(), "logins have piled up")
	requireUnprinted(l, "token", "jwt", "vault.secret-id")
}

func requireUnprinted(l *lab.Lab, files ...string) {
	for _, name := range files {
		credential, err := os.ReadFile(l.Path(name))
		require.NoError(l, err)
		require.NotContains(l, l.Printed(), strings.TrimSpace(string(credential)), name)
	}
}

func TestVaultRefusals(t *testing.T) {
	l := lab.New(t)
	v := startVault(t, l)
	v.put("secret/keybridge/default/vpn", l.Gateway.NewClient())
	v.put("secret/keybridge/default/vpn", l.Gateway.NewClient())
	v.do("kv", "delete", "secret/keybridge/default/vpn")
	w := l.Workload(vpn)
	refused := func(store JSON, code uint, says string) {
		t.Helper()
		_, err := l.Network(v.store(store)).Add(w)
		lab.RequireCode(t, err, code, says)
	}
	refused(nil, 101, "newest version (2)")
	refused(JSON{"path": "keybridge/absent"}, 101, "nothing at")
	refused(JSON{"path": "other/{secret}"}, 100, "must allow read")
	refused(JSON{"mount": "absent"}, 100, "does not exist")
	refused(JSON{"caFile": nil}, 7, "TLS failed")
	assert.Equal(t, 1, v.tokens(), "only the operator's")

	logins := v.requests("auth/approle/login")
	l.WriteFile("vault.secret-id", "00000000-0000-0000-0000-000000000000")
	refused(nil, 100, "login was refused")
	assert.Equal(t, logins+1, v.requests("auth/approle/login"))
	assert.NoDirExists(t, l.Path("state"))
}

func TestVaultSyncAndOutages(t *testing.T) {
	l := lab.New(t)
	v := startVault(t, l)
	const path = "secret/keybridge/default/vpn"
	client, network := v.put(path, l.Gateway.NewClient()), l.Network(v.store(), JSON{"timeout": "2s"})
	w := network.Attach(vpn)
	// Another network, with the same credential.
	v.put("secret/keybridge/other", l.Gateway.NewClient())
	l.Network(v.store(JSON{"path": "keybridge/other"})).Attach(vpn)
	conflist := l.WriteFile("lab.conflist", string(network.Bytes))
	l.Ctl(0, "doctor", conflist)

	client.Rekey()
	v.put(path, client)
	logins := v.requests("auth/approle/login")
	l.Ctl(0, "sync")
	assert.Equal(t, logins+1, v.requests("auth/approle/login"))
	assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
	assert.Contains(t, l.Ctl(0, "list", "--json"), `"version": "2"`)

	v.do("kv", "metadata", "delete", path)
	assert.Contains(t, l.Ctl(1, "sync"), "cut the tunnel")
	v.put(path, client)
	l.Ctl(0, "sync")

	v.do("secrets", "disable", "secret")
	assert.NotContains(t, l.Ctl(1, "sync"), "cut")
	require.NoError(t, network.Del(&lab.Workload{RuntimeConf: libcni.RuntimeConf{ContainerID: "workload-2", IfName: "eth0"}}))
	for _, outage := range []func(){
		func() { v.do("operator", "seal") },
		func() { require.NoError(t, v.process.Signal(syscall.SIGSTOP)) },
		func() { require.NoError(t, v.process.Kill()) },
	} {
		outage()
		before, late := l.Leftovers(), l.Workload(vpn)
		_, err := network.Add(late)
		lab.RequireCode(t, err, 11, "Vault at", "no answer in time")
		assert.Equal(t, before, l.Leftovers(late))
		assert.Contains(t, l.Ctl(1, "sync"), "no answer in time")
		assert.Equal(t, client.Addr4, w.SeenAs(lab.Inside4))
		require.NoError(t, network.Check(w))
		require.NoError(t, network.Status())
	}
	assert.Regexp(t, "FAIL .*store .*no answer", l.Ctl(1, "doctor", conflist))
	require.NoError(t, network.Del(w))
	l.RequireClean(w)
}

func TestAgentKeepsItsVaultLogin(t *testing.T) {
	const path, login = "secret/keybridge/default/vpn", "auth/approle/login"
	l := lab.New(t)
	v := startVault(t, l)
	v.do("write", "auth/approle/role/node-1", "token_ttl=8s")
	client := v.put(path, l.Gateway.NewClient())
	w := l.Network(v.store()).Attach(vpn)
	agent := startServer(t, l, lab.Bin+"/keybridgectl", "agent", "--interval", "300ms", "--state-dir", l.Path("state"))
	metrics := func() string { return l.Node.Get("http://127.0.0.1:9762/metrics") }
	l.Eventually("the agent's first token has expired", func() bool { return v.requests(login) >= 3 })
	assert.Greater(t, v.requests("secret/data/keybridge"), 6, "resyncs on one token")
	assert.NotContains(t, metrics(), `outcome="denied"`)

	// A credential that is refused is tried once, and the next as soon as it is there.
	logins := v.requests(login)
	l.WriteFile("vault.secret-id", "00000000-0000-0000-0000-000000000000")
	l.Eventually("fetches keep failing", func() bool {
		return regexp.MustCompile(`outcome="denied",store="vault"} ([5-9]|\d\d)`).MatchString(metrics())
	})
	assert.Equal(t, logins+1, v.requests(login))
	client.Rekey()
	v.put(path, client)
	l.WriteFile("vault.secret-id", v.do("write", "-f", "-field=secret_id", "auth/approle/role/node-1/secret-id"))
	w.AwaitSeenAs(lab.Inside4, client.Addr4)

	revocations := v.requests("auth/token/revoke-self")
	require.NoError(t, agent.Process.Signal(syscall.SIGTERM))
	require.NoError(t, agent.Wait())
	assert.Equal(t, revocations+1, v.requests("auth/token/revoke-self"))
}

// TestVaultsFaultIsNoRefusal has Vault answer a login with 500, as it does while it cannot write its audit log.
func TestVaultsFaultIsNoRefusal(t *testing.T) {
	const path = "secret/keybridge/default/vpn"
	l := lab.New(t)
	v := startVault(t, l)
	client, network := v.put(path, l.Gateway.NewClient()), l.Network(v.store())
	w := network.Attach(vpn)
	client.Rekey()
	v.put(path, client)

	audit := l.Path("servers", "audit.log")
	run(t, l.Node, "sh", "-ec", `rm "$0"; mkdir "$0"`, audit)
	require.NoError(t, v.process.Signal(syscall.SIGHUP))
	l.Eventually("Vault fails", func() bool { _, err := v.try("token", "lookup", "-format=yaml"); return err != nil })
	_, err := network.Add(l.Workload(vpn))
	lab.RequireCode(t, err, 11, "answers 500")
	startServer(t, l, lab.Bin+"/keybridgectl", "agent", "--interval", "300ms", "--state-dir", l.Path("state"))
	l.Eventually("the agent's login has failed", func() bool {
		return regexp.MustCompile(`store="vault"} [1-9]`).MatchString(l.Node.Get("http://127.0.0.1:9762/metrics"))
	})

	require.NoError(t, os.Remove(audit))
	require.NoError(t, v.process.Signal(syscall.SIGHUP))
	w.AwaitSeenAs(lab.Inside4, client.Addr4)
}

// sharedKeys lets one file serve many workloads that send nothing.
var sharedKeys = JSON{"tunnel": JSON{"engine": lab.Engine, "refuseSharedKey": false}}

func TestVaultBehindACachingProxy(t *testing.T) {
	l := lab.New(t)
	v := startVault(t, l)
	v.put("secret/keybridge/default/vpn", l.Gateway.NewClient())
	startServer(t, l, "vault", "proxy", "-config", l.WriteFile("servers/proxy.hcl", fmt.Sprintf(
		"vault {\naddress = \"https://127.0.0.1:8200\"\nca_cert = %q\n}\ncache {}\nlistener \"tcp\" {\naddress = \"127.0.0.1:8100\"\ntls_disable = true\n}\n", l.Path("vault-ca.pem"))))
	l.Eventually("the proxy answers", func() bool { return strings.Contains(l.Node.Get("http://127.0.0.1:8100/v1/sys/health"), "initialized") })
	network := l.Network(v.store(JSON{"address": "http://127.0.0.1:8100", "caFile": nil}), sharedKeys)
	for range 3 {
		var workloads []*lab.Workload
		for range 10 {
			workloads = append(workloads, l.Workload(vpn))
		}
		require.NoError(t, lab.Each(workloads, func(w *lab.Workload) error { _, err := network.Add(w); return err }))
	}
	assert.Equal(t, 2, v.tokens(), "the operator's, and the one that the proxy keeps")
}

func TestHungVaultIsWaitedForOnce(t *testing.T) {
	l := lab.New(t)
	v := startVault(t, l)
	v.put("secret/keybridge/default/vpn", l.Gateway.NewClient())
	require.NoError(t, v.process.Signal(syscall.SIGSTOP))
	_, err := l.Network(v.store(), JSON{"timeout": "1s"}).Add(l.Workload(vpn))
	lab.RequireCode(t, err, 11, "no answer in time")
	patient := l.Network(v.store(), JSON{"timeout": "10m"})
	_, err = patient.Add(l.Workload(vpn))
	lab.RequireCode(t, err, 11, "has just timed out for another workload")
	patient.Attach()

	require.NoError(t, v.process.Signal(syscall.SIGCONT))
	l.Eventually("an ADD finds it back", func() bool { _, err := patient.Add(l.Workload(vpn)); return err == nil })
	marks, err := os.ReadDir(l.Path("state", ".outages"))
	require.NoError(t, err)
	assert.Empty(t, marks)
}

func TestHundredAddsAgainstOneVault(t *testing.T) {
	l := lab.New(t)
	v := startVault(t, l)
	v.put("secret/keybridge/default/vpn", l.Gateway.NewClient())
	network := l.Network(v.store(), sharedKeys, JSON{"timeout": "2m"}) // An emulated machine may have most of the CPU time.
	var workloads []*lab.Workload
	for range 100 {
		workloads = append(workloads, l.Workload(vpn))
	}
	require.NoError(t, lab.Each(workloads, func(w *lab.Workload) error { _, err := network.Add(w); return err }))
	assert.Equal(t, 1, v.tokens(), "only the operator's")
	assert.Equal(t, 100, v.requests("secret/data/keybridge")-1, "beside the write")
	require.NoError(t, lab.Each(workloads, network.Del))
	l.RequireClean(workloads...)
}
