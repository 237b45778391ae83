# For Multus. A pod asks for it with both annotations:
#   k8s.v1.cni.cncf.io/networks: keybridge
#   keybridge/secret: vpn
# The store and the policy come from the node's pinned.json, and cannot be set here.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: keybridge
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "keybridge",
      "type": "keybridge",
      "delegate": {
        "type": "bridge",
        "bridge": "kb1",
        "ipam": { "type": "host-local", "dataDir": "/run/cni/networks", "subnet": "10.58.0.0/24" }
      }
    }
