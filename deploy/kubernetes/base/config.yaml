apiVersion: v1
kind: Namespace
metadata:
  name: keybridge-system
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: keybridge
  namespace: keybridge-system
data:
  # The cluster's service range, and its pod range if tunnelled pods call others directly.
  # With it, cluster DNS and services work from inside a tunnelled pod. Comma-separated.
  CLUSTER_CIDRS: ""
  # "false" where pods get keybridge only through Multus, and to uninstall.
  CHAIN: "true"
  # The runtime classes that use the pod's own network namespace, as runc and crun do.
  RUNTIME_CLASSES: ""
  # The operator's part of pinned.json on every node.
  policy.json: |
    {
      "store": { "type": "kubernetes" }
    }
