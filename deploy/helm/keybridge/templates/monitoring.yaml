{{- if (.Values.prometheusRule).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: keybridge
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "keybridge.labels" (list . "node" .Values.prometheusRule.labels) | nindent 4 }}
spec:
  groups:
    {{- range (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
    {{- if eq .name "keybridge" }}
    {{- list . | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}
{{- if (.Values.dashboard).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: keybridge-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "keybridge.labels" (list . "node" .Values.dashboard.labels) | nindent 4 }}
data:
  keybridge.json: {{ .Files.Get "files/keybridge.json" | quote }}
{{- end }}
