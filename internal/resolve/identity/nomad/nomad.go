// Package nomad has Nomad vouch for a workload. The proof is the allocation that the container
// id names: a job can forge any NOMAD_ argument, but it cannot choose that id.
package nomad

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/keybridge-cni/keybridge/internal/fault"
	"github.com/keybridge-cni/keybridge/internal/resolve/identity"
	"github.com/keybridge-cni/keybridge/internal/resolve/remote"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
	"github.com/keybridge-cni/keybridge/pkg/secret"
)

// ErrNotFound marks a 404 that carries Nomad's own words, and not those of a proxy.
var ErrNotFound = errors.New("unknown to Nomad")

// Agent is this node's Nomad client agent.
type Agent struct {
	endpoint  remote.Endpoint
	tokenFile string
	client    remote.Client
}

// New reads the orchestrator's configuration.
func New(o *strictjson.Object) *Agent {
	return &Agent{endpoint: remote.ReadEndpoint(o, "http://127.0.0.1:4646"), tokenFile: o.Path("tokenFile", "")}
}

// Get reads one object, and returns the index for a blocking query that follows. needs names the right that a refused token lacks.
func (a *Agent) Get(ctx context.Context, path string, query url.Values, needs string, out any) (index uint64, err error) {
	server := "Nomad at " + a.endpoint.Address
	client, err := a.client.For(a.endpoint.TLS())
	if err != nil {
		return 0, err
	}
	var token secret.Value // A Nomad without ACLs needs none.
	if a.tokenFile != "" {
		token, err = remote.ReadCredential("orchestrator.tokenFile", a.tokenFile)
	}
	if err != nil {
		return 0, err
	}
	target := url.URL{Path: path, RawQuery: query.Encode()}
	reply, err := remote.Send(ctx, client, remote.Request{
		Server: server, Method: http.MethodGet, URL: a.endpoint.Address + target.RequestURI(),
		Header: http.Header{"X-Nomad-Token": {token.Reveal()}},
	})
	if err != nil {
		return 0, err
	}
	defer reply.Body.Close()
	body, err := io.ReadAll(reply.Body)
	if err == nil && reply.StatusCode == http.StatusOK {
		err = json.Unmarshal(body, out)
	}
	if err != nil {
		return 0, remote.Failure(server, err)
	}
	if reply.StatusCode == http.StatusOK {
		index, _ = strconv.ParseUint(reply.Header.Get("X-Nomad-Index"), 10, 64) // Not every reply has one.
		return index, nil
	}
	said := strings.TrimSpace(string(body))
	if reply.StatusCode == http.StatusNotFound && (said == "alloc not found" || said == "variable not found") {
		return 0, ErrNotFound
	}
	return 0, remote.Refusal(server, reply.StatusCode, said, "the token in orchestrator.tokenFile must be valid, and have "+needs, token)
}

// Probe checks that the address is a client agent's, and that it takes the token.
func (a *Agent) Probe(ctx context.Context) error {
	_, err := a.nodeID(ctx)
	return err
}

func (a *Agent) nodeID(ctx context.Context) (string, error) {
	var self struct{ Stats map[string]map[string]string }
	_, err := a.Get(ctx, "/v1/agent/self", nil, "agent:read", &self)
	if err != nil {
		return "", err
	}
	if id := self.Stats["client"]["node_id"]; id != "" {
		return id, nil
	}
	return "", fault.New(fault.BadConfig, "%s is not a client agent: set orchestrator.address to this node's", a.endpoint.Address)
}

// allocation is what is read of one.
type allocation struct {
	ID, Name, Namespace, NodeID, JobID, TaskGroup string
	NodeName, DesiredStatus, ClientStatus         string
	Job                                           struct{ Region, ParentID string }
}

func (a *allocation) hasEnded() bool {
	return slices.Contains([]string{"stop", "evict"}, a.DesiredStatus) ||
		slices.Contains([]string{"complete", "failed", "lost"}, a.ClientStatus)
}

// Identify accepts an allocation that is live and on this node, unless the arguments contradict it.
func (a *Agent) Identify(ctx context.Context, claim identity.Claim) (identity.Identity, error) {
	var none identity.Identity
	if !regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`).MatchString(claim.ContainerID) {
		return none, fault.New(fault.Denied, "the container id is not an allocation's: this network is for Nomad's workloads")
	}
	node, err := a.nodeID(ctx)
	if err != nil {
		return none, err
	}
	// A client can learn of an allocation before the server that it asks.
	alloc := new(allocation)
	err = remote.Await(ctx, ErrNotFound, func() error {
		_, err := a.Get(ctx, "/v1/allocation/"+claim.ContainerID, nil, "read-job", alloc)
		return err
	})
	switch {
	case errors.Is(err, ErrNotFound):
		return none, fault.New(fault.Denied,
			"Nomad does not show this allocation: it does not exist, or the node's token lacks read-job in its namespace")
	case err != nil:
		return none, err
	case alloc.NodeID != node:
		return none, fault.New(fault.Denied, "the allocation is on another node: orchestrator.address must be this node's agent")
	case alloc.hasEnded():
		return none, fault.New(fault.Denied, "the allocation has ended, and gets no secret")
	case alloc.ID != claim.ContainerID || alloc.Job.Region == "":
		return none, fault.New(fault.Denied, "Nomad's reply is not that allocation with its job: check orchestrator.address")
	}
	facts := map[string]string{
		"NOMAD_ALLOC_ID": alloc.ID, "NOMAD_NAMESPACE": alloc.Namespace, "NOMAD_JOB_ID": alloc.JobID,
		"NOMAD_GROUP_NAME": alloc.TaskGroup, "NOMAD_REGION": alloc.Job.Region,
	}
	for _, arg := range claim.Args {
		if fact, known := facts[arg.Key]; known && arg.Value != fact {
			return none, fault.New(fault.Denied, "%s in CNI_ARGS contradicts the allocation: a workload may not set it", arg.Key)
		}
	}
	return alloc.identity(), nil
}

func (a *allocation) identity() identity.Identity {
	id := identity.Identity{Namespace: a.Namespace, Workload: a.JobID, Group: a.TaskGroup, Node: a.NodeName}
	if parent := a.Job.ParentID; parent != "" && strings.HasPrefix(a.JobID, parent+"/") {
		id.Workload = parent
	}
	// The name ends in the index, whatever brackets the job has put before it.
	if index := regexp.MustCompile(`\[(\d+)\]$`).FindStringSubmatch(a.Name); index != nil {
		id.Index = index[1]
	}
	return id
}
