package reconcile

// Flag is something about an attachment that needs an operator.
type Flag string

// The flags of docs/troubleshooting.md.
const (
	FlagDamaged       Flag = "damaged"
	FlagGone          Flag = "gone"
	FlagHidden        Flag = "hidden"
	FlagDead          Flag = "dead"
	FlagRevoked       Flag = "cut"
	FlagUnanswered    Flag = "unanswered"
	FlagBlocked       Flag = "blocked"
	FlagNarrowed      Flag = "narrowed"
	FlagNoSecret      Flag = "no-secret"
	FlagKeyReused     Flag = "key-reused"
	FlagNoKillSwitch  Flag = "no-kill-switch"
	FlagNoFrameFilter Flag = "no-frame-filter"
	FlagNoMasquerade  Flag = "no-masquerade"
	FlagNoAgent       Flag = "no-agent"
	FlagNoPort        Flag = "no-forwarded-port"
	FlagNoForwarder   Flag = "no-forwarder"
	FlagNoStatus      Flag = "no-status"
	FlagNotEnrolled   Flag = "not-enrolled"
	FlagMTUTooLarge   Flag = "mtu-too-large"
)

// Advice says what a flag means, and what to do about it.
type Advice struct {
	Meaning, Cure string
}

func (a Advice) String() string { return a.Meaning + ": " + a.Cure }

// Flags has the advice for each.
var Flags = map[Flag]Advice{
	FlagDamaged: {"its record is damaged", "restart the workload"},
	FlagGone:    {"its namespace is gone", "have the runtime send DEL or GC; for a hub, run keybridgectl sync"},
	FlagHidden: {
		"its namespace cannot be seen from here",
		"run keybridgectl as root on the node, or mount the runtime's folder of namespaces into its container",
	},
	FlagDead:    {"its tunnel's link or worker is gone", "run keybridgectl sync"},
	FlagRevoked: {"its secret has been deleted, or it may no longer read the secret", "restore it, and run keybridgectl sync"},
	FlagUnanswered: {
		"its tunnel sends, and gets no answer",
		"check the endpoint, and that the server knows the public key; keybridgectl sync tries the next server",
	},
	FlagBlocked: {"its packets do not leave the node (only show and doctor check this)", "keybridgectl doctor names the place"},
	FlagNarrowed: {
		"its secret has given up destinations, which stay blocked for it",
		"put them back into the secret. To reach them in clear instead, restart the workload or run keybridgectl sync --allow-narrower",
	},
	FlagNoSecret: {
		"its secret is not in the file store, so it runs on the key that it has",
		"mount or restore the store's folder; if the secret was deleted on purpose, run keybridgectl sync",
	},
	FlagKeyReused:     {"its key is used twice", "set share for both, give each its own secret, or use a ticket"},
	FlagNoKillSwitch:  {"its kill switch is missing or changed", "run keybridgectl sync"},
	FlagNoFrameFilter: {"a packet socket could send past its kill switch, as on a link that was added later", "run keybridgectl sync"},
	FlagNoMasquerade:  {"the masquerade rule is missing, as after a firewall's restart", "run keybridgectl sync"},
	FlagNoAgent: {
		"it has several servers, or sets probe, status or forward, and no agent runs",
		"systemctl enable --now keybridge-agent",
	},
	FlagNoPort:      {"there is no forwarded port", "check that the provider offers one for this key and server"},
	FlagNoForwarder: {"its DNS forwarder is not running, so no name resolves", "run keybridgectl sync"},
	FlagNoStatus:    {"its status port is not served", "give status a port that the workload does not use"},
	FlagNotEnrolled: {
		"its gateway has refused its ticket, or has not answered",
		"see to the gateway or store a new ticket, and run keybridgectl sync",
	},
	FlagMTUTooLarge: {"the path loses packets as large as its MTU", "lower the MTU, or leave it out"},
}
