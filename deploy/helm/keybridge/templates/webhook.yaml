{{- $own := .Values.webhook }}
{{- $ports := $own.ports }}
{{- $budget := $own.podDisruptionBudget }}
# The webhook fills this with its certificate.
apiVersion: v1
kind: Secret
{{ include "keybridge.metadata" (list . "webhook" "keybridge-webhook") }}
---
apiVersion: v1
kind: Service
{{ include "keybridge.metadata" (list . "webhook" "keybridge-webhook") }}
spec:
  selector: {app.kubernetes.io/name: keybridge-webhook}
  ports:
    - {name: webhook, port: 443, targetPort: {{ $ports.webhook }} }
    - {name: metrics, port: 8080, targetPort: {{ $ports.metrics }} }
{{- if $budget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "keybridge.metadata" (list . "webhook" "keybridge-webhook") }}
spec:
  {{- if hasKey $budget "minAvailable" }}
  minAvailable: {{ $budget.minAvailable }}
  {{- else }}
  maxUnavailable: {{ $budget.maxUnavailable }}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/name: keybridge-webhook}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
{{ include "keybridge.metadata" (list . "webhook" "keybridge-webhook") }}
spec:
  replicas: {{ $own.replicas }}
  {{- include "keybridge.given" (dict "strategy" $own.strategy) | indent 2 }}
  selector:
    matchLabels: {app.kubernetes.io/name: keybridge-webhook}
  template:
    metadata:
      labels:
        {{- include "keybridge.labels" (list . "webhook" $own.podLabels) | nindent 8 }}
      annotations:
        {{- $checksum := list $own.runtimeClasses (join "," .Values.allowNetAdmin) | toJson | sha256sum | trunc 12 }}
        {{- merge (dict "checksum/config" $checksum) ($own.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: keybridge-webhook
      {{- include "keybridge.given" (dict
        "priorityClassName" $own.priorityClassName
        "nodeSelector" $own.nodeSelector
        "affinity" $own.affinity "securityContext" $own.podSecurityContext "hostNetwork" $own.hostNetwork) | indent 6 }}
      topologySpreadConstraints:
      {{- with $own.topologySpreadConstraints }}
        {{- include "keybridge.items" . | indent 8 }}
      {{- else }}
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {app.kubernetes.io/name: keybridge-webhook}
      {{- end }}
      # It needs no tunnel, and a new cluster's nodes all have the taint.
      tolerations:
        - {key: keybridge/not-ready, operator: Exists}
        - {key: startup-taint.cluster-autoscaler.kubernetes.io/keybridge, operator: Exists}
        {{- include "keybridge.items" $own.tolerations | indent 8 }}
      {{- include "keybridge.imagePullSecrets" . | indent 6 }}
      containers:
        - name: webhook
          image: {{ include "keybridge.image" . }}
          {{- include "keybridge.given" (dict "imagePullPolicy" .Values.image.pullPolicy "args" $own.extraArgs) | indent 10 }}
          command:
            - /keybridge-webhook
            - --policy=/config/policy.json
            - --namespace={{ .Release.Namespace }}
            - --runtime-classes=$(RUNTIME_CLASSES)
            - --allow-net-admin=$(ALLOW_NET_ADMIN)
            - --guard-image=$(GUARD_IMAGE)
            - --port={{ $ports.webhook }}
            - --metrics=:{{ $ports.metrics }}
            - --health=:{{ $ports.health }}
            {{- range include "keybridge.pullSecrets" . | fromJsonArray }}
            - --guard-pull-secret={{ . }}
            {{- end }}
            {{- range $name, $value := $own.defaults }}
            {{- /* The kubelet would expand $(NAME). */}}
            - {{ printf "--default=%s=%s" $name (join "," $value) | replace "$" "$$" | toJson }}
            {{- end }}
          env:
            - {name: GUARD_IMAGE, value: {{ include "keybridge.image" . | quote }} }
            - name: RUNTIME_CLASSES
              valueFrom: {configMapKeyRef: {name: keybridge, key: RUNTIME_CLASSES}}
            - name: ALLOW_NET_ADMIN
              valueFrom: {configMapKeyRef: {name: keybridge, key: ALLOW_NET_ADMIN}}
            {{- include "keybridge.items" $own.extraEnv | indent 12 }}
          ports:
            - {name: webhook, containerPort: {{ $ports.webhook }} }
            - {name: metrics, containerPort: {{ $ports.metrics }} }
          readinessProbe:
            httpGet: {port: {{ $ports.health }}, path: /readyz}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: {{ $ports.health }}, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $own.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            {{- include "keybridge.items" $own.extraVolumeMounts | indent 12 }}
      volumes:
        - name: config
          configMap: {name: keybridge}
        {{- include "keybridge.items" $own.extraVolumes | indent 8 }}
