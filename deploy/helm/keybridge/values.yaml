image:
  repository: localhost/keybridge
  tag: dev
  pullSecrets: []

# The ranges of the cluster's services and of its pods. They go around every tunnel.
clusterCIDRs: []
# The cluster's domain and its resolver, as cluster.local@10.96.0.10. Only those names reach that resolver.
clusterDNS: []

# false where pods get keybridge only through Multus.
chain: true
# true takes keybridge off every node. Do that before helm uninstall.
uninstall: false

# Where a distribution keeps its files: k3s, rke2, gke or talos. None is tested on the distribution itself.
preset: ""
# Each of these overrides the preset.
paths:
  # The runtime's plugins and conflists.
  cniBin: ""
  cniConf: ""
  # /etc/keybridge, or /var/lib/keybridge where /etc is read-only.
  config: ""
  # The runtime's network namespaces.
  netns: ""

# The operator's part of pinned.json on every node.
policy:
  store: {type: kubernetes}

install:
  resources:
    requests: {cpu: 10m, memory: 32Mi}
agent:
  # To revive workers and DNS forwarders, the agent is privileged and sees the node's processes.
  # With false it has four capabilities, and only reports them.
  revive: true
  resources:
    requests: {cpu: 10m, memory: 32Mi}
webhook:
  replicas: 2
  # The runtime classes that use the pod's own network namespace, as runc and crun do.
  runtimeClasses: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}

# Needs the Prometheus operator. The agent then serves its metrics on the node's addresses, without authentication.
podMonitor:
  enabled: false
  labels: {}

# For manifests that are rendered and applied without Helm.
createNamespace: false
