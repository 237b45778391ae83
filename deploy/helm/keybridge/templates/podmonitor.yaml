{{- if .Values.podMonitor.enabled }}
{{- $own := .Values.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: keybridge
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "keybridge.labels" (list . "node" $own.labels) | nindent 4 }}
  {{- include "keybridge.given" (pick $own "annotations") | indent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: keybridge}
  podMetricsEndpoints:
    - port: metrics
      {{- include "keybridge.given" (pick $own "interval" "scrapeTimeout" "relabelings" "metricRelabelings") | indent 6 }}
{{- end }}
