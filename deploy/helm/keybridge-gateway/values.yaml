# values.schema.json refuses every value that is not here, and every one that is malformed.

image:
  repository: localhost/keybridge
  tag: dev
  # As sha256:..., which then counts in the place of the tag.
  digest: ""
  pullPolicy: ""
  # Names, or {name: ...}.
  pullSecrets: []
# The same, where other charts have it.
imagePullSecrets: []

# gateway.json, with at least endpoint, subnets and profiles. The chart sets identityFile, stateDir, secretsDir and metrics itself.
# The replicas follow a change of profiles and tickets without a restart. A profile's via names a Secret in this namespace.
config: {}

# The Secret with what keybridge-gateway identity prints. The chart does not make it.
identity:
  secretName: keybridge-gateway
  key: identity

# Each replica takes a node of its own, and uses that node's network.
replicas: 2
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""

# Moves the addresses to a replica that works. Leave it off where something else moves them.
keepalived:
  enabled: false
  # Any image that has keepalived 2 on its PATH, and the program of check.
  image: ""
  # The nodes' link. It gets each profile's source, and the endpoint's address if config has that.
  interface: eth0
  # For an endpoint that is a name or is behind NAT: the address at which it reaches the node, as 203.0.113.9/32.
  addresses: []
  # No other group on the LAN may have this number.
  virtualRouterID: 78
  # Succeeds if the URL that follows answers with 200.
  check: /usr/bin/wget -q -O /dev/null
  resources:
    requests: {cpu: 10m, memory: 16Mi}

# It sets the node's sysctls for forwarding and conntrack, and may need /dev/net/tun. With false it has only NET_ADMIN
# and NET_BIND_SERVICE: the node then needs kernel WireGuard, IP forwarding, and nf_conntrack_tcp_be_liberal.
privileged: true
resources:
  requests: {cpu: 100m, memory: 64Mi}
# The node's port for /healthz, /readyz and /metrics.
metricsPort: 9764

commonLabels: {}
podLabels: {}
podAnnotations: {}
podSecurityContext: {}
# The gateway itself never calls the API server. An extra container may.
serviceAccountName: ""
extraArgs: []
extraEnv: []
extraContainers: []
extraVolumes: []
extraVolumeMounts: []

podDisruptionBudget:
  enabled: true
  # Or minAvailable, which then counts in its place.
  maxUnavailable: 1

# Needs the Prometheus operator. The metrics are then on the node's addresses, without authentication.
podMonitor:
  enabled: false
  labels: {}
  annotations: {}
  interval: ""
  scrapeTimeout: ""
  relabelings: []
  metricRelabelings: []

# Installs the alert rules for gateways. Enable it in one release of this chart. It needs the Prometheus operator, and podMonitor or another scrape.
prometheusRule:
  enabled: false
  labels: {}

# Installs the dashboard as a ConfigMap, with the label by which Grafana's sidecar finds it. One chart is enough for that.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
