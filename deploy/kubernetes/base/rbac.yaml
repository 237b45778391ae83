# The plugin's own account. It changes nothing in the cluster.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: keybridge-node
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
---
# The DaemonSet's. The ValidatingAdmissionPolicy keybridge-agent holds what it writes to its own node.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: keybridge-agent
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: keybridge-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
---
# To verify a pod's UID and node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keybridge-node
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
# Not bound here. A namespace opts in with a RoleBinding; see examples/.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keybridge-secret-reader
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
---
# The same, for Vault's kubernetes login.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keybridge-token-requester
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keybridge-agent
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
rules:
  # To replace the pods that started before the installer.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, delete]}
  # For the readiness gate, the Events, and the start-up taint.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
  # To discover the Services' ranges.
  - {apiGroups: [networking.k8s.io], resources: [servicecidrs], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: keybridge-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
rules:
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get, list, watch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [keybridge-webhook]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keybridge-node
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keybridge-node}
subjects:
  - {kind: ServiceAccount, name: keybridge-node, namespace: keybridge-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keybridge-agent
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keybridge-agent}
subjects:
  - {kind: ServiceAccount, name: keybridge-agent, namespace: keybridge-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: keybridge-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keybridge-webhook}
subjects:
  - {kind: ServiceAccount, name: keybridge-webhook, namespace: keybridge-system}
---
# To give the plugin a token that outlives the DaemonSet's pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keybridge-agent
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [keybridge-node], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: keybridge-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [keybridge-webhook], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keybridge-agent
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keybridge-agent}
subjects:
  - {kind: ServiceAccount, name: keybridge-agent, namespace: keybridge-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: keybridge-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keybridge-webhook}
subjects:
  - {kind: ServiceAccount, name: keybridge-webhook, namespace: keybridge-system}
