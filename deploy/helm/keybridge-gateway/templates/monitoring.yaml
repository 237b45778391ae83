{{- if (.Values.prometheusRule).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "keybridge-gateway.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{ include "keybridge-gateway.labels" (list . .Values.prometheusRule.labels) }}
spec:
  groups:
    {{- range (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
    {{- if eq .name "keybridge-gateway" }}
    {{- list . | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}
{{- if (.Values.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "keybridge-gateway.name" . }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ include "keybridge-gateway.labels" (list . .Values.dashboard.labels) }}
data:
  keybridge.json: {{ .Files.Get "files/keybridge.json" | quote }}
{{- end }}
