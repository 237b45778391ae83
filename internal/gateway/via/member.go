package via

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/keybridge-cni/keybridge/internal/datapath"
	"github.com/keybridge-cni/keybridge/internal/datapath/netns"
	"github.com/keybridge-cni/keybridge/internal/datapath/routing"
	"github.com/keybridge-cni/keybridge/internal/datapath/veth"
	"github.com/keybridge-cni/keybridge/internal/datapath/wireguard"
	"github.com/keybridge-cni/keybridge/internal/datapath/worker"
	"github.com/keybridge-cni/keybridge/internal/hub"
	"github.com/keybridge-cni/keybridge/internal/reconcile"
	"github.com/keybridge-cni/keybridge/internal/resolve"
	"github.com/keybridge-cni/keybridge/internal/settings"
	"github.com/keybridge-cni/keybridge/internal/spec"
	"github.com/keybridge-cni/keybridge/internal/state"
	"github.com/keybridge-cni/keybridge/internal/strictjson"
)

// A member is the gateway's place at one secret's hub. Unlike a workload it has no kill switch: the gateway's table is that.
type member struct {
	*Tunnels
	node reconcile.Node
	// key has the secret's name as its container.
	key state.Key
}

func (t *Tunnels) member(secret string) member {
	return member{t, t.syncer().Node(), state.Key{Network: memberNetwork, ContainerID: secret, IfName: LinkOf(t.Link, secret)}}
}

// LinkOf names the link from the gateway with that WireGuard link to a secret's hub.
func LinkOf(gatewayLink, secret string) string {
	return datapath.ExitPrefix + datapath.Digest([]string{gatewayLink, secret})[:12]
}

// keep joins the hub if need be, and gives the link what the hub has now.
func (m member) keep(ctx context.Context) (s Status) {
	hubRecord, place := m.find()
	if hubRecord == nil {
		if s.Problem = m.join(ctx); s.Problem != nil {
			return s
		}
		hubRecord, place = m.find()
	}
	if hubRecord == nil {
		return Status{Problem: errors.New("its hub has gone again")}
	}
	server := hubRecord.Tunnel().Server()
	s.DNS = server.DNS
	for _, address := range server.Addresses {
		s.Families = append(s.Families, spec.FamilyOf(address.Addr()))
	}
	linkErr := m.connect(hubRecord.Tunnel(), place)
	s.Problem = cmp.Or(linkErr, m.problemOf(hubRecord))
	return s
}

// find returns nil unless a hub that is ready lists the member.
func (m member) find() (*state.Record, spec.Member) {
	keys, _ := m.node.Dir.List(state.HubNetwork) // Joining says what is wrong with the folder.
	for _, key := range keys {
		members, _ := m.node.Dir.Members(key)
		i := members.Index(m.key)
		r, _ := m.node.Dir.Load(key)
		if i >= 0 && r != nil && r.Phase == state.Ready {
			return r, spec.Member{Hub: key.ContainerID, Number: members.All[i].Number, IsAdmitted: true}
		}
	}
	return nil, spec.Member{}
}

// join does what the plugin does for a workload that sets share.
func (m member) join(ctx context.Context) error {
	store, _ := json.Marshal(map[string]map[string]string{"store": {"dir": m.SecretsDir, "path": "{secret}"}})
	policy := &resolve.Policy{
		Lookup: resolve.ReadLookup(strictjson.ParseStored(store)), Allow: settings.DefaultAllow(false, false),
		TunnelName: m.key.IfName, RefuseSharedKey: true,
	}
	w, err := resolve.Resolve(ctx, policy, m.Link, "KEYBRIDGE_SHARE=true;KEYBRIDGE_SECRET="+m.key.ContainerID)
	if err != nil {
		return err
	}
	engine, err := wireguard.ChooseEngine(m.Engine)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(m.node.Dir.Path(m.key), 0o700); err != nil {
		return err
	}
	completer := func(values settings.Values, _ *spec.Proposal) reconcile.Completer {
		return resolve.Completer{Values: values, LookUpTimeout: resolve.EnrolShare, EnrolTimeout: resolve.EnrolShare, Log: m.Log}
	}
	inputs := state.Inputs{Settings: w.Settings, Secret: state.Secret{Ref: *w.Secret, Lookup: policy.Raw}.Of(w.Item)}
	offer := reconcile.Offer{Wanted: reconcile.Wanted{Inputs: inputs, Proposal: w.Proposal, Engine: engine}}
	request := hub.Request{Hub: w.HubName(string(m.node.Dir)), Key: m.key, Offer: offer, Item: w.Item, Completer: completer}
	_, _, err = hub.Join(ctx, m.node, request)
	if errors.Is(err, os.ErrPermission) {
		err = fmt.Errorf("%w: the tunnel takes all of root's privileges, so under systemd install via.conf", err)
	}
	if err != nil {
		return errors.Join(err, m.leave(ctx))
	}
	return nil
}

// connect makes or repairs the link, and its routes.
func (m member) connect(hubTunnel *spec.Tunnel, place spec.Member) error {
	p, err := resolve.ProposeMember(hubTunnel, place, m.key.IfName, settings.Values{})
	if err != nil {
		return err
	}
	tunnel := &spec.Tunnel{Spec: p.Spec, Choices: spec.Choices{Server: p.Server, MTU: hubTunnel.Choices.MTU}}
	owner := "keybridge " + m.key.IfName
	ownEnd := &wireguard.Link{NS: netns.Own(), Tunnel: tunnel, Owner: owner, Worker: worker.In(m.node.Dir.Path(m.key))}
	link := veth.Member{Link: ownEnd, HubPath: m.node.Dir.HubNamespace(place.Hub)}
	if !link.IsUp() {
		if err := link.Create(); err != nil {
			return err
		}
	}
	if _, err := datapath.Converge(link.CompareSettings, link.CompareAddresses); err != nil {
		return err
	}
	if _, err := link.Configure(); err != nil {
		return err
	}
	_, err = datapath.Converge(routing.Exit(m.key.IfName).Compare)
	return err
}

func (m member) problemOf(hubRecord *state.Record) error {
	condition, err := m.node.ConditionOf(hubRecord)
	switch {
	case err != nil:
		return err
	case condition.Revoked:
		return errors.New("its secret has been deleted")
	case condition.Dead || condition.Snapshot.NoTimestamps:
		return errors.New("its tunnel is being made again")
	case condition.Unanswered != 0:
		return errors.New(condition.Unanswered.String())
	}
	return nil
}

// leave removes the hub, and with that the link.
func (m member) leave(ctx context.Context) error {
	if err := hub.Leave(ctx, m.node, hub.Departure{Key: m.key}); err != nil {
		return err
	}
	if link, _ := netns.Own().Link(m.key.IfName); link != nil {
		_ = netns.Own().Netlink.LinkDel(link) // The kernel is about to remove it with the hub's namespace.
	}
	return os.RemoveAll(m.node.Dir.Path(m.key))
}
