{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace }}
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
{{- end }}
apiVersion: v1
kind: ConfigMap
{{ include "keybridge.metadata" (list . "node" "keybridge") }}
data:
  # The ranges that go around every tunnel, comma-separated. If it is empty, the Services' ranges are discovered.
  CLUSTER_CIDRS: {{ join "," .Values.clusterCIDRs | quote }}
  # The cluster's domain and its resolver, as cluster.local@10.96.0.10. If it is empty, they are discovered.
  CLUSTER_DNS: {{ join "," .Values.clusterDNS | quote }}
  # "false" where pods get keybridge only through Multus.
  CHAIN: {{ .Values.chain | quote }}
  # "true" takes keybridge off every node.
  UNINSTALL: {{ .Values.uninstall | quote }}
  # The runtime classes that use the pod's own network namespace, as runc and crun do.
  RUNTIME_CLASSES: {{ join "," .Values.webhook.runtimeClasses | quote }}
  # Patterns for the names of containers that may be privileged or have NET_ADMIN in a tunnelled pod, comma-separated.
  ALLOW_NET_ADMIN: {{ join "," .Values.allowNetAdmin | quote }}
  # The operator's part of pinned.json on every node.
  policy.json: |
    {{- $policy := deepCopy .Values.policy }}
    {{- if (.Values.nodeTicket).secretName }}
    {{- $_ := set $policy "nodeTicket" (printf "%s/node-tickets" (include "keybridge.paths" . | fromJson).config) }}
    {{- end }}
    {{- toPrettyJson $policy | nindent 4 }}
{{- if .Values.resourceQuota.enabled }}
---
# GKE admits pods of these classes only under a quota.
apiVersion: v1
kind: ResourceQuota
{{ include "keybridge.metadata" (list . "node" "keybridge") }}
spec:
  hard:
    pods: {{ .Values.resourceQuota.pods | int | quote }}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
