{{- $port := required "config needs endpoint, subnets and profiles: see docs/guide-kubernetes.md" .Values.config.endpoint | splitList ":" | last }}
{{- $pullSecrets := list }}
{{- range concat .Values.image.pullSecrets .Values.imagePullSecrets }}
{{- $pullSecrets = append $pullSecrets (kindIs "map" . | ternary . (dict "name" .)) }}
{{- end }}
{{- $vias := list }}
{{- range .Values.config.profiles }}{{ with .via }}{{ $vias = append $vias . | uniq }}{{ end }}{{ end }}
{{- if and $vias (not .Values.privileged) }}
{{- fail "a profile with via makes a network namespace: set privileged to true" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
{{ include "keybridge-gateway.metadata" (list .) }}
spec:
  replicas: {{ .Values.replicas }}
  # A new replica needs the port that the old one has.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  minReadySeconds: 5
  selector:
    matchLabels: {{ include "keybridge-gateway.selector" . }}
  template:
    metadata:
      labels: {{ include "keybridge-gateway.labels" (list . .Values.podLabels) }}
      {{- /* These take a restart. A running replica follows all else. */}}
      {{- $fixed := list (pick .Values.config "subnets" "link" "engine" "fingerprint") .Values.podMonitor.enabled }}
      {{- if .Values.keepalived.enabled }}{{ $fixed = append $fixed (include "keybridge-gateway.keepalived" .) }}{{ end }}
      annotations: {{ merge (dict "checksum/config" (toJson $fixed | sha256sum | trunc 12)) .Values.podAnnotations | toJson }}
    spec:
      hostNetwork: true
      automountServiceAccountToken: {{ ne .Values.serviceAccountName "" }}
      {{- include "keybridge-gateway.given" (pick .Values.AsMap
        "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "serviceAccountName") | indent 6 }}
      {{- include "keybridge-gateway.given" (dict "securityContext" .Values.podSecurityContext "imagePullSecrets" $pullSecrets) | indent 6 }}
      containers:
        - name: gateway
          {{- with .Values.image }}
          image: {{ .repository }}{{ with .tag }}:{{ . }}{{ end }}{{ with .digest }}@{{ . }}{{ end }}
          {{- end }}
          command: [/keybridge-gateway, serve, --config=/etc/keybridge/gateway.json, --down-at-exit]
          {{- include "keybridge-gateway.given" (dict
            "imagePullPolicy" .Values.image.pullPolicy "args" .Values.extraArgs "env" .Values.extraEnv "resources" .Values.resources) | indent 10 }}
          # They are the node's, so the scheduler never puts two replicas on one.
          ports:
            - {name: tunnels, containerPort: {{ $port }}, protocol: UDP}
            - {name: enrolment, containerPort: {{ $port }}, protocol: TCP}
            - {name: metrics, containerPort: {{ .Values.metricsPort }}, protocol: TCP}
          # A standby counts as ready, or no rollout and no drain could go on. So neither probe asks /readyz.
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.metricsPort }}, path: /healthz}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.metricsPort }}, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_BIND_SERVICE]}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/keybridge, readOnly: true}
            - {name: identity, mountPath: /identity, readOnly: true}
            - {name: state, mountPath: /state}
            {{- range $i, $name := $vias }}
            - {name: via-{{ $i }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- if .Values.keepalived.enabled }}
        - name: keepalived
          image: {{ .Values.keepalived.image | quote }}
          command: [keepalived, --dont-fork, --log-console, --no-syslog, --vrrp, --use-file, /config/keepalived.conf]
          resources: {{ toJson .Values.keepalived.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW, NET_BROADCAST, SETGID, SETUID]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: run, mountPath: /run}
        {{- end }}
        {{- range .Values.extraContainers }}
        - {{ toJson . }}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "keybridge-gateway.name" . }} }
        - name: identity
          secret:
            secretName: {{ .Values.identity.secretName | quote }}
            items: [{key: {{ .Values.identity.key | quote }}, path: identity, mode: 0400}]
        # It holds the identity too, which so never reaches the node's disk.
        - name: state
          emptyDir: {medium: Memory}
        {{- range $i, $name := $vias }}
        # Without it, only the profiles that leave through it are not served.
        - name: via-{{ $i }}
          secret: {secretName: {{ quote $name }}, defaultMode: 0400, optional: true}
        {{- end }}
        - name: run
          emptyDir: {medium: Memory}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- with .Values.podDisruptionBudget }}
{{- if .enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "keybridge-gateway.metadata" (list $) }}
spec:
  {{- if hasKey . "minAvailable" }}
  minAvailable: {{ .minAvailable }}
  {{- else }}
  maxUnavailable: {{ .maxUnavailable }}
  {{- end }}
  selector:
    matchLabels: {{ include "keybridge-gateway.selector" $ }}
{{- end }}
{{- end }}
