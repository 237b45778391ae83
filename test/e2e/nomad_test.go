//go:build e2e

package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/hashicorp/nomad/api"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/keybridge-cni/keybridge/test/lab"
)

// nomad is a server and a client on the node, with ACLs. Only the tests have the management token.
type nomad struct {
	cli
	t          testing.TB
	stopClient func()
}

const nomadCommon = `data_dir = %q
bind_addr = "127.0.0.1"
disable_update_check = true
advertise {
  http = "127.0.0.1"
  rpc = "127.0.0.1"
  serf = "127.0.0.1"
}
acl { enabled = true }
consul {
  server_auto_join = false
  client_auto_join = false
  auto_advertise = false
}
`

// startNomad starts a server, and a client that has a network and a token with these policies.
func startNomad(t testing.TB, l *lab.Lab, conflist string, policies ...string) *nomad {
	t.Helper()
	n := startNomadServer(t, l, filepath.Dir(l.WriteFile("net.d/keybridge.conflist", conflist)))
	create := []string{"acl", "token", "create", "-name=node-1", "-t={{.SecretID}}"}
	for _, policy := range policies {
		n.do("acl", "policy", "apply", "keybridge-"+policy, lab.Root+"/deploy/nomad/"+policy+".policy.hcl")
		create = append(create, "-policy=keybridge-"+policy)
	}
	l.WriteFile("nomad.token", n.do(create...))
	n.startClient()
	return n
}

// startNomadServer runs with mutual TLS if the folder servers/tls has certificates.
func startNomadServer(t testing.TB, l *lab.Lab, cniConfigDir string) *nomad {
	t.Helper()
	n := &nomad{cli: cli{l, "nomad", []string{"NOMAD_ADDR=http://127.0.0.1:5646"}}, t: t}
	tls, dir := func(string) string { return "" }, l.Path("servers", "tls")
	if _, err := os.Stat(dir); err == nil {
		n.env = []string{"NOMAD_ADDR=https://127.0.0.1:5646", "NOMAD_CACERT=" + dir + "/nomad-agent-ca.pem",
			"NOMAD_CLIENT_CERT=" + dir + "/global-cli-nomad.pem", "NOMAD_CLIENT_KEY=" + dir + "/global-cli-nomad-key.pem"}
		tls = func(role string) string {
			return fmt.Sprintf("tls {\nhttp = true\nrpc = true\nverify_https_client = true\nca_file = \"%[1]s/nomad-agent-ca.pem\"\n"+
				"cert_file = \"%[1]s/global-%[2]s-nomad.pem\"\nkey_file = \"%[1]s/global-%[2]s-nomad-key.pem\"\n}\n", dir, role)
		}
	}
	server := l.WriteFile("servers/server.hcl", fmt.Sprintf(nomadCommon, l.Path("nomad-server"))+tls("server")+
		"ports { http = 5646 }\nserver {\nenabled = true\nbootstrap_expect = 1\n}\n")
	l.WriteFile("servers/client.hcl", fmt.Sprintf(nomadCommon, l.Path("nomad-client"))+tls("client")+fmt.Sprintf(`client {
  enabled = true
  servers = ["127.0.0.1:4647"]
  network_interface = "uplink"
  cpu_total_compute = 8000
  cni_path = %q
  cni_config_dir = %q
  options { "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean" }
  chroot_env {
    %q = "/usr/bin/keybridgectl"
    %q = "/usr/bin/busybox"
  }
}
plugin "raw_exec" {
  config { enabled = true }
}
`, lab.Bin+":"+lab.Tools, cniConfigDir, lab.Bin+"/keybridgectl", command(t, "busybox").Path))
	l.Private("nomad-server", "nomad-client")

	startServer(t, l, "nomad", "agent", "-config", server)
	const management = "11111111-2222-3333-4444-555555555555"
	n.await("acl", "bootstrap", l.WriteFile("servers/management", management))
	n.env = append(n.env, "NOMAD_TOKEN="+management)
	n.await("var", "put", "-force", "keyring/ready", "a=b")
	return n
}

func (n *nomad) startClient() {
	cmd := startServer(n.t, n.lab, "nomad", "agent", "-config", n.lab.Path("servers", "client.hcl"))
	n.stopClient = func() { _, _ = cmd.Process.Signal(os.Interrupt), cmd.Wait() }
	n.lab.Eventually("the client is ready", func() bool { out, _ := n.try("node", "status"); return strings.Contains(out, "ready") })
}

func (n *nomad) put(path string, client *lab.Client) *lab.Client {
	n.do("var", "put", "-force", path, "wireguard=@"+n.lab.WriteFile("servers/upload", client.File()))
	return client
}

func (n *nomad) get(path string, out any) {
	require.NoError(n.t, json.Unmarshal([]byte(n.do("operator", "api", path)), out))
}

// submit registers the example job after change has had its way with it.
func (n *nomad) submit(id string, change func(*api.Job, map[string]string)) {
	var file struct{ Job *api.Job }
	require.NoError(n.t, json.Unmarshal([]byte(n.do("job", "run", "-output", lab.Root+"/deploy/nomad/web.nomad.hcl")), &file))
	job, group := file.Job, file.Job.TaskGroups[0]
	job.ID, job.Name, group.Count = &id, &id, new(1)
	group.RestartPolicy = &api.RestartPolicy{Attempts: new(0), Mode: new("fail")}
	group.ReschedulePolicy = &api.ReschedulePolicy{Attempts: new(0), Unlimited: new(false)}
	change(job, group.Networks[0].CNI.Args)
	n.do("job", "run", "-detach", "-json", n.lab.WriteFile("servers/job.json", lab.Encode(JSON{"Job": job})))
}

// allocs waits until a job, or its children, have count allocations with that status, or with any.
func (n *nomad) allocs(job, status string, count int) (found []*api.AllocationListStub) {
	n.t.Helper()
	n.lab.Eventually(fmt.Sprint(job, " is ", status), func() bool {
		found = nil
		n.get("/v1/allocations?namespace=*", &found)
		found = slices.DeleteFunc(found, func(a *api.AllocationListStub) bool {
			if a.JobID != job && !strings.HasPrefix(a.JobID, job+"/") {
				return true
			}
			require.False(n.t, a.ClientStatus == "failed" && status != "failed", events(a))
			return status != "" && a.ClientStatus != status || status == "running" && a.TaskStates["server"].State != "running"
		})
		return len(found) == count
	})
	slices.SortFunc(found, func(a, b *api.AllocationListStub) int { return strings.Compare(a.Name, b.Name) })
	return found
}

func events(a *api.AllocationListStub) (text string) {
	for task, state := range a.TaskStates {
		for _, event := range state.Events {
			text += task + ": " + event.DisplayMessage + "\n"
		}
	}
	return text
}

func (n *nomad) host(a *api.AllocationListStub) *lab.Host {
	return lab.HostAt(n.t, "/var/run/netns/"+a.ID)
}

// runExample runs the shipped job as it is, and checks that each replica has its own key.
func (n *nomad) runExample(put func(name string) *lab.Client) (clients []*lab.Client, allocs []*api.AllocationListStub) {
	l, job := n.lab, lab.Root+"/deploy/nomad/web.nomad.hcl"
	for i := range 3 {
		clients = append(clients, put(fmt.Sprint("vpn-", i)))
	}
	assert.Equal(n.t, "valid\n", l.Ctl(0, "validate", l.WriteFile("job.json", n.do("job", "run", "-output", job)), l.Path("net.d", "keybridge.conflist")))
	startAgent(n.t, l)
	n.do("job", "run", "-detach", job)
	allocs = n.allocs("web", "running", 3)
	for i, a := range allocs {
		assert.Equal(n.t, clients[i].Addr4, n.host(a).SeenAs(lab.Inside4))
	}
	l.Eventually("the deployment is healthy", func() bool { return strings.Contains(n.do("job", "deployments", "web"), "successful") })
	assert.Zero(n.t, l.InClear())
	l.Ctl(0, "doctor", l.Path("net.d"))
	return clients, allocs
}

func (n *nomad) stopAndRequireClean(job string, count int) {
	n.do("job", "stop", "-detach", job)
	n.allocs(job, "complete", count)
	n.lab.Eventually("Nomad has sent its DELs", func() bool { return len(n.lab.Leftovers()) == 0 })
	requireUnprinted(n.lab, "nomad.token")
}

func TestNomadGuide(t *testing.T) {
	l := lab.New(t)
	useDefaultPaths(t, l)
	require.NoError(t, unix.Mount("tmpfs", "/opt", "tmpfs", 0, ""))
	t.Cleanup(func() { _ = unix.Unmount("/opt", unix.MNT_DETACH) })
	n := startNomadServer(t, l, "/opt/cni/config")
	n.startClient()
	serveExample(t, l)
	l.Gateway.Configure("lo", providerDNS+"/32")
	l.Gateway.NameServer(providerDNS, 53).Know("ifconfig.me", lab.Inside4)
	account := l.Gateway.NewClient()
	account.Extra = "DNS = " + providerDNS
	checkout := filepath.Dir(l.WriteFile("servers/checkout/provider.conf", account.File()))
	run(t, l.Node, "ln", "-s", lab.Root+"/deploy", lab.Root+"/conflist", checkout)

	shell := cli{l, "sh", append(n.env, "PATH="+os.Getenv("PATH"))}
	// The test is root already, and does systemd's work itself.
	const preamble = `cd "$0"; sudo() { [ "$1" = systemctl ] || "$@"; }; `
	for _, b := range blocksOf(t, "guide-nomad.md") {
		b.requireShown(t, shell.do("-ec", preamble+b.commands, checkout), providersAddress, account.Addr4)
		if strings.Contains(b.commands, "systemctl restart nomad") {
			n.stopClient()
			n.startClient()
		}
	}
	assert.Zero(t, l.InClear())
	n.do("job", "stop", "hello")
	l.Eventually("Nomad has sent its DEL", func() bool { return len(l.Leftovers()) == 0 })
}

func TestNomadWithVariables(t *testing.T) {
	l := lab.New(t)
	n := startNomad(t, l, l.Shipped("conflist/nomad.conflist"), "node", "variables")
	clients, allocs := n.runExample(func(name string) *lab.Client {
		client := l.Gateway.NewClient()
		client.Extra = "DNS = 10.77.53.1"
		return n.put("keybridge/web/"+name, client)
	})
	l.Gateway.Configure("lo", "10.77.53.1/32")
	l.Gateway.NameServer("10.77.53.1", 53)
	l.Node.NameServer("10.59.0.1", 8600)
	for name, resolver := range map[string]string{"web.service.consul": "10.59.0.1", "example.net": "10.77.53.1"} {
		assert.Contains(t, n.do("alloc", "exec", "-i=false", "-task=server", allocs[0].ID, "busybox", "nslookup", "-type=txt", name, "10.77.53.1"), `"`+resolver+`"`)
	}
	assert.Contains(t, n.do("alloc", "exec", "-i=false", "-task=server", allocs[0].ID, "busybox", "nc", lab.Inside4, "7"), clients[0].Addr4)

	var services []api.ServiceRegistration
	l.Eventually("the services are registered", func() bool { n.get("/v1/service/web", &services); return len(services) == 3 })
	for _, service := range services {
		neighbour := fmt.Sprint("http://", service.Address, ":", service.Port)
		l.Eventually("a replica reaches "+neighbour, func() bool { return strings.Contains(n.host(allocs[0]).Get(neighbour), "404 Not Found") })
	}
	var alloc api.Allocation
	n.get("/v1/allocation/"+allocs[0].ID, &alloc)
	mapped := alloc.AllocatedResources.Shared.Ports[slices.IndexFunc(alloc.AllocatedResources.Shared.Ports, func(p api.PortMapping) bool { return p.Label == "http" })]
	for from, to := range map[*lab.Host]string{
		l.Node: fmt.Sprint(services[0].Address, ":", services[0].Port), l.Internet: fmt.Sprint(mapped.HostIP, ":", mapped.Value),
	} {
		l.Eventually("the job's server answers at "+to, func() bool { return strings.Contains(from.Get("http://"+to), "404 Not Found") })
	}

	clients[1].Rekey()
	n.put("keybridge/web/vpn-1", clients[1])
	n.do("var", "purge", "keybridge/web/vpn-2")
	assert.Contains(t, l.Ctl(1, "sync"), "there is no Variable")
	assert.Equal(t, clients[1].Addr4, n.host(allocs[1]).SeenAs(lab.Inside4))
	l.InClear()
	l.RequireUnreached(n.host(allocs[2]), lab.Call{Addr: lab.Inside4})

	token, err := os.ReadFile(l.Path("nomad.token"))
	require.NoError(t, err)
	l.WriteFile("nomad.token", "00000000-0000-0000-0000-000000000000")
	assert.Contains(t, l.Ctl(1, "sync"), "answers 403")
	assert.Equal(t, clients[0].Addr4, n.host(allocs[0]).SeenAs(lab.Inside4))
	l.WriteFile("nomad.token", string(token))
	n.stopAndRequireClean("web", 3)

	_, err = l.Conflist(l.Shipped("conflist/nomad.conflist")).Add(&lab.Workload{RuntimeConf: libcni.RuntimeConf{
		ContainerID: allocs[0].ID, NetNS: l.Workload().Path, IfName: "eth0", Args: [][2]string{{"KEYBRIDGE_SECRET", "vpn-0"}},
	}})
	lab.RequireCode(t, err, 100, "has ended")
}

func TestNomadDeploymentWithADeadKeyFails(t *testing.T) {
	l := lab.New(t)
	n := startNomad(t, l, l.Shipped("conflist/nomad.conflist"), "node", "variables")
	startAgent(t, l)
	for _, job := range []string{"guarded", "waiting"} {
		n.put("keybridge/"+job+"/vpn-0", l.Gateway.NewClient()).Rekey()
		n.submit(job, func(j *api.Job, args map[string]string) {
			j.Update = &api.UpdateStrategy{MinHealthyTime: new(time.Second), HealthyDeadline: new(40 * time.Second), ProgressDeadline: new(41 * time.Second)}
			if job == "waiting" {
				args["KEYBRIDGE_WAIT"] = "1s"
			}
		})
	}
	status := func(job, state string) string { return n.do("alloc", "status", n.allocs(job, state, 1)[0].ID) }
	guarded := n.allocs("guarded", "", 1)[0].ID
	l.Eventually("the check says why", func() bool {
		time.Sleep(time.Second)
		return regexp.MustCompile(`the tunnel answers .*failure`).MatchString(n.do("alloc", "status", guarded)) &&
			strings.Contains(n.do("alloc", "checks", guarded), "the tunnel is unanswered: its server does not answer")
	})
	assert.Contains(t, status("waiting", "failed"), "did not answer within 1s")
	assert.Regexp(t, `(?s)Task "guard" \(prestart\) is "dead".*Exit Code: 1`, status("guarded", "failed"))
	assert.Contains(t, n.do("alloc", "logs", "-stderr", "-task", "guard", guarded), "has not answered")
	for _, job := range []string{"guarded", "waiting"} {
		l.Eventually("the deployment has failed", func() bool { return strings.Contains(n.do("job", "deployments", job), "failed") })
	}
}

func TestNomadKeepsJobsApart(t *testing.T) {
	l := lab.New(t)
	n := startNomad(t, l, l.Shipped("conflist/nomad.conflist"), "node", "variables")
	n.do("namespace", "apply", "other")
	n.put("keybridge/victim/vpn-0", l.Gateway.NewClient())
	thieves := []struct {
		id, says string
		change   func(*api.Job, map[string]string)
	}{
		{"by-name", `keybridge/by-name/vpn-0`, func(*api.Job, map[string]string) {}},
		{"by-path", "name must start with", func(_ *api.Job, args map[string]string) { args["KEYBRIDGE_SECRET"] = "../victim/vpn-0" }},
		{"victim", `in the namespace "other"`, func(j *api.Job, _ map[string]string) { j.Namespace = new("other") }},
		{"by;id", "NOMAD_JOB_ID in CNI_ARGS contradicts", func(_ *api.Job, args map[string]string) { args["NOMAD_JOB_ID"] = "victim" }},
		{"by-meta", "was given before", func(j *api.Job, args map[string]string) {
			j.Meta, args["NOTE"] = map[string]string{"note": "x;NOMAD_JOB_ID=victim"}, "${NOMAD_META_note}"
		}},
		{"by-mode", "guard: Exit Code: 1", func(j *api.Job, _ map[string]string) { j.TaskGroups[0].Networks[0].Mode = "bridge" }},
	}
	for _, thief := range thieves {
		n.submit(thief.id, thief.change)
	}
	for _, thief := range thieves {
		assert.Contains(t, events(n.allocs(thief.id, "failed", 1)[0]), thief.says)
	}
	n.submit("victim/dispatch-1", func(j *api.Job, _ map[string]string) { j.ParentID, j.Dispatched = new("victim"), true })
	assert.Contains(t, events(n.allocs("victim/dispatch-1", "failed", 1)[0]), "{workload} is")
	assert.Empty(t, l.Workers())

	// A task with its own identity, and the node's resolver.
	l.Node.Configure("lo", "10.59.0.1/32")
	l.Node.Serve("10.59.0.1", 53)
	own := l.Gateway.NewClient()
	own.Extra = "DNS = " + lab.Gateway4
	n.put("keybridge/own/vpn-0", own)
	n.submit("own", func(j *api.Job, args map[string]string) {
		args["KEYBRIDGE_DNS"], args["KEYBRIDGE_BYPASS"] = "keep", "10.59.0.1/32"
		j.TaskGroups[0].Tasks[1].Identity = &api.WorkloadIdentity{Env: true}
	})
	alloc := n.allocs("own", "running", 1)[0]
	answer, err := n.host(alloc).Ask(lab.Call{Network: "udp", Addr: "10.59.0.1", Port: 53})
	require.NoError(t, err)
	assert.Equal(t, "10.59.0.1", answer.Server)
	task := cli{l, "nomad", []string{"NOMAD_TOKEN=" + n.do("alloc", "exec", "-i=false", "-task=server", alloc.ID, "busybox", "sh", "-c", "echo $NOMAD_TOKEN")}}
	n.do("var", "put", "nomad/jobs/own", "visible=yes")
	assert.Contains(t, task.do("var", "get", "nomad/jobs/own"), "visible", "the identity works")
	output, err := task.try("var", "get", "keybridge/own/vpn-0")
	require.Error(t, err)
	assert.Contains(t, output, "Permission denied")
	n.stopAndRequireClean("own", 1)
}

// sleeper makes a job outlast its client: under cgroup v1, a restarted one loses its exec tasks.
func (n *nomad) sleeper(j *api.Job, _ map[string]string) {
	server := j.TaskGroups[0].Tasks[1]
	server.Driver, server.Config = "raw_exec", JSON{"command": command(n.t, "sleep").Path, "args": []string{"600"}}
	j.TaskGroups[0].Tasks = []*api.Task{server}
}

func TestNomadRestartAfterAnotherJobHasStopped(t *testing.T) {
	l := lab.New(t)
	n := startNomad(t, l, l.Shipped("conflist/nomad.conflist"), "node", "variables")
	for _, job := range []string{"brief", "lasting"} {
		n.put("keybridge/"+job+"/vpn-0", l.Gateway.NewClient())
		n.submit(job, n.sleeper)
		n.allocs(job, "running", 1)
	}
	n.do("job", "stop", "-detach", "brief")
	l.Eventually("its DEL has come", func() bool { return len(l.Leases()) == 1 })
	alloc := n.allocs("lasting", "running", 1)[0]
	n.stopClient()
	n.startClient()
	// From inside the task, which a failed CHECK would leave in its old namespace.
	n.await("alloc", "exec", "-i=false", "-task=server", alloc.ID, "/bin/true")
	assert.Contains(t, n.do("alloc", "exec", "-i=false", "-task=server", alloc.ID, command(t, "busybox").Path, "nc", lab.Inside4, "7"), "10.77.0.3")
	n.stopAndRequireClean("lasting", 1)
}

func TestNomadWithVault(t *testing.T) {
	l := lab.New(t)
	v := startVault(t, l)
	n := startNomad(t, l, l.Shipped("conflist/nomad-vault.conflist"), "node")
	const path = "secret/keybridge/default/web/"
	clients, allocs := n.runExample(func(name string) *lab.Client { return v.put(path+name, l.Gateway.NewClient()) })
	conn, _, err := n.host(allocs[0]).Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	clients[0].Rekey()
	v.put(path+"vpn-0", clients[0])
	l.Ctl(0, "sync")
	lab.RequireEcho(t, conn, 1000)
	require.NoError(t, conn.Close())
	n.stopAndRequireClean("web", 3)

	v.put("secret/keybridge/default/lasting/vpn-0", l.Gateway.NewClient())
	n.submit("lasting", n.sleeper)
	alloc := n.allocs("lasting", "running", 1)[0]
	conn, _, err = n.host(alloc).Dial(lab.Call{Addr: lab.Inside4})
	require.NoError(t, err)
	workers := l.Workers()
	require.NoError(t, v.process.Kill())
	n.stopClient()
	lab.RequireEcho(t, conn, 1000)
	n.startClient()
	n.await("alloc", "exec", "-i=false", "-task=server", alloc.ID, "/bin/true")
	lab.RequireEcho(t, conn, 1000)
	assert.Equal(t, workers, l.Workers())
	require.NoError(t, conn.Close())
	n.stopAndRequireClean("lasting", 1)
}

func TestNomadChildJobsOverMutualTLS(t *testing.T) {
	l := lab.New(t)
	dir := l.Path("servers", "tls")
	run(t, l.Node, "sh", "-ec", `mkdir -p "$0"; cd "$0"; nomad tls ca create; for role in server client cli; do nomad tls cert create -$role; done`, dir)
	orchestrator := JSON{
		"type": "nomad", "address": "https://127.0.0.1:4646", "tokenFile": l.Path("nomad.token"),
		"caFile": dir + "/nomad-agent-ca.pem", "certFile": dir + "/global-cli-nomad.pem", "keyFile": dir + "/global-cli-nomad-key.pem",
	}
	conflist := func() string {
		return lab.Encode(JSON{"cniVersion": "1.0.0", "name": "keybridge", "plugins": []JSON{
			l.Plugin(JSON{"allow": JSON{"secret": true, "status": true, "bypass": true, "zones": true}, "orchestrator": orchestrator, "store": JSON{"type": "nomad", "path": "keybridge/{workload}/{group}/{secret}"}}),
		}})
	}
	n := startNomad(t, l, conflist(), "node", "variables")
	for id, start := range map[string][]string{"dispatched": {"job", "dispatch", "-detach"}, "periodic": {"job", "periodic", "force", "-detach"}} {
		client := n.put("keybridge/"+id+"/web/vpn-0", l.Gateway.NewClient())
		n.submit(id, func(j *api.Job, _ map[string]string) {
			if j.Type = new("batch"); id == "periodic" {
				j.Periodic = &api.PeriodicConfig{SpecType: new("cron"), Specs: []string{"0 0 29 2 *"}}
			} else {
				j.ParameterizedJob = &api.ParameterizedJobConfig{}
			}
		})
		n.do(append(start, id)...)
		alloc := n.allocs(id, "running", 1)[0]
		assert.Equal(t, client.Addr4, n.host(alloc).SeenAs(lab.Inside4))
		n.stopAndRequireClean(alloc.JobID, 1)
	}

	orchestrator["address"] = "https://127.0.0.1:5646"
	assert.Contains(t, l.Ctl(1, "doctor", l.WriteFile("wrong.conflist", conflist())), "not a client agent")
	delete(orchestrator, "certFile")
	delete(orchestrator, "keyFile")
	assert.Contains(t, l.Ctl(1, "doctor", l.WriteFile("wrong.conflist", conflist())), "TLS failed")
}
