# For Multus. A pod asks for it with both annotations:
#   k8s.v1.cni.cncf.io/networks: private
#   keybridge/secret: vpn
# The store and the policy come from the node's pinned.json, and cannot be set here.
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: private
spec:
  config: |
    {
      "cniVersion": "1.0.0",
      "name": "private",
      "type": "keybridge",
      "delegate": {
        "type": "bridge",
        "bridge": "kb1",
        "ipam": { "type": "host-local", "dataDir": "/var/lib/cni/networks", "subnet": "10.89.0.0/24" }
      }
    }
