# values.schema.json refuses every value that is not here, and every one that is malformed.

image:
  repository: localhost/keybridge
  tag: dev
  # As sha256:..., which then counts in the place of the tag.
  digest: ""
  pullPolicy: ""
  # Names, or {name: ...}. A tunnelled pod gets them too, for its guard, and so needs Secrets of these names in its namespace
  # unless the image is on its node already.
  pullSecrets: []
# The same, where other charts have it.
imagePullSecrets: []

# The ranges that go around every tunnel. By default they are the Services' ranges, from the ServiceCIDR API.
# To reach pods too, as headless Services need, list the Services' ranges and the pods' range.
clusterCIDRs: []
# The cluster's domain and its resolver, as cluster.local@10.96.0.10. Only those names reach that resolver.
# By default they are what the kubelet gives to pods.
clusterDNS: []

# A tunnelled pod is refused if a container is privileged or has NET_ADMIN, unless the container's name matches one of
# these patterns, as istio-init or linkerd-*. Such a container can remove the kill switch and read the key.
allowNetAdmin: []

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

# A Secret in keybridge's namespace with what keybridge-gateway ticket --cluster prints, under any key. Pods can then name a
# gateway's profile in the place of a secret. Further keys are the tickets of standby gateways. The chart does not make it.
nodeTicket:
  secretName: ""

# For every object of the chart.
commonLabels: {}

# These are for the DaemonSet's pods. A tunnelled pod does not start on a node that has none.
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
priorityClassName: system-node-critical
podLabels: {}
podAnnotations: {}
podSecurityContext:
  # Where SELinux is enforced, no other type may write the node's plugins.
  seLinuxOptions: {type: spc_t}
updateStrategy: {}
extraVolumes: []

install:
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  extraArgs: []
  extraEnv: []
  extraVolumeMounts: []
agent:
  # To revive workers and DNS forwarders, the agent is privileged and sees the node's processes.
  # With false it has four capabilities, and only reports them.
  revive: true
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # Such as --interval=15m.
  extraArgs: []
  extraEnv: []
  extraVolumeMounts: []

webhook:
  replicas: 2
  # The runtime classes that use the pod's own network namespace, as runc and crun do.
  runtimeClasses: []
  # Settings for the pods that it sees, where neither they nor their service accounts give them, as {mtu: 1380}.
  defaults: {}
  timeoutSeconds: 10
  # true where the API server cannot reach pods, as on EKS with another CNI. The ports are then the node's.
  hostNetwork: false
  ports: {webhook: 9443, metrics: 8080, health: 8081}
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  nodeSelector:
    kubernetes.io/os: linux
  # keybridge's own start-up taints are always tolerated.
  tolerations: []
  affinity: {}
  # Without any, the replicas are spread over the nodes.
  topologySpreadConstraints: []
  priorityClassName: system-cluster-critical
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  strategy: {}
  podDisruptionBudget:
    enabled: true
    # Or minAvailable, which then counts in its place.
    maxUnavailable: 1
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# GKE admits pods of the two critical priority classes only under a quota.
resourceQuota:
  enabled: true
  pods: 20000

# Needs the Prometheus operator. The agent then serves its metrics on the node's addresses, without authentication.
podMonitor:
  enabled: false
  labels: {}
  annotations: {}
  interval: ""
  scrapeTimeout: ""
  relabelings: []
  metricRelabelings: []

# Installs the alert rules for nodes. It needs the Prometheus operator, and podMonitor or another scrape.
prometheusRule:
  enabled: false
  labels: {}

# Installs the dashboard as a ConfigMap, with the label by which Grafana's sidecar finds it. One chart is enough for that.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

# For manifests that are rendered and applied without Helm.
createNamespace: false
