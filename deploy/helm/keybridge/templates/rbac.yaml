# The plugin's own account. It changes nothing in the cluster.
apiVersion: v1
kind: ServiceAccount
{{ include "keybridge.metadata" (list . "node" "keybridge-node") }}
---
# To verify a pod's UID and node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "keybridge.clusterMetadata" (list . "node" "keybridge-node") }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "keybridge.clusterMetadata" (list . "node" "keybridge-node") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keybridge-node}
subjects:
  - {kind: ServiceAccount, name: keybridge-node, namespace: {{ .Release.Namespace }} }
---
# Not bound here. A namespace opts in with a RoleBinding; see examples/.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "keybridge.clusterMetadata" (list . "node" "keybridge-secret-reader") }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, watch]}
---
# The same, for Vault's kubernetes login.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "keybridge.clusterMetadata" (list . "node" "keybridge-token-requester") }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
---
# The DaemonSet's. The ValidatingAdmissionPolicy keybridge-agent holds what it writes to its own node.
apiVersion: v1
kind: ServiceAccount
{{ include "keybridge.metadata" (list . "node" "keybridge-agent") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "keybridge.clusterMetadata" (list . "node" "keybridge-agent") }}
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
kind: ClusterRoleBinding
{{ include "keybridge.clusterMetadata" (list . "node" "keybridge-agent") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keybridge-agent}
subjects:
  - {kind: ServiceAccount, name: keybridge-agent, namespace: {{ .Release.Namespace }} }
---
# To give the plugin a token that outlives the DaemonSet's pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "keybridge.metadata" (list . "node" "keybridge-agent") }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [keybridge-node], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "keybridge.metadata" (list . "node" "keybridge-agent") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keybridge-agent}
subjects:
  - {kind: ServiceAccount, name: keybridge-agent, namespace: {{ .Release.Namespace }} }
---
apiVersion: v1
kind: ServiceAccount
{{ include "keybridge.metadata" (list . "webhook" "keybridge-webhook") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "keybridge.clusterMetadata" (list . "webhook" "keybridge-webhook") }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get, list, watch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [keybridge-webhook]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
{{ include "keybridge.clusterMetadata" (list . "webhook" "keybridge-webhook") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: keybridge-webhook}
subjects:
  - {kind: ServiceAccount, name: keybridge-webhook, namespace: {{ .Release.Namespace }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "keybridge.metadata" (list . "webhook" "keybridge-webhook") }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [keybridge-webhook], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
{{ include "keybridge.metadata" (list . "webhook" "keybridge-webhook") }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: keybridge-webhook}
subjects:
  - {kind: ServiceAccount, name: keybridge-webhook, namespace: {{ .Release.Namespace }} }
