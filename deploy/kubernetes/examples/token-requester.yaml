# Lets keybridge log in to Vault for the pods of the namespace that this is applied to.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keybridge-token-requester
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keybridge-token-requester}
subjects:
  - {kind: ServiceAccount, name: keybridge-node, namespace: keybridge-system}
