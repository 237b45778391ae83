# Lets keybridge read the Secrets of the namespace that this is applied to.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keybridge-secret-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keybridge-secret-reader}
subjects:
  - {kind: ServiceAccount, name: keybridge-node, namespace: keybridge-system}
