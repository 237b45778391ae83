apiVersion: v1
kind: Namespace
metadata:
  name: keybridge-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# GKE admits pods of these classes only under a quota.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: keybridge
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
spec:
  hard:
    pods: "20000"
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: keybridge
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
data:
  # The ranges that go around every tunnel, comma-separated. If it is empty, the Services' ranges are discovered.
  CLUSTER_CIDRS: ""
  # The cluster's domain and its resolver, as cluster.local@10.96.0.10. If it is empty, they are discovered.
  CLUSTER_DNS: ""
  # "false" where pods get keybridge only through Multus.
  CHAIN: "true"
  # "true" takes keybridge off every node.
  UNINSTALL: "false"
  # The runtime classes that use the pod's own network namespace, as runc and crun do.
  RUNTIME_CLASSES: ""
  # Patterns for the names of containers that may be privileged or have NET_ADMIN in a tunnelled pod, comma-separated.
  ALLOW_NET_ADMIN: ""
  # The operator's part of pinned.json on every node.
  policy.json: |
    {
      "store": {
        "type": "kubernetes"
      }
    }
