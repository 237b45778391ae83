{{- with .Values.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "keybridge-gateway.metadata" (list $ .labels) }}
  {{- include "keybridge-gateway.given" (pick . "annotations") | indent 2 }}
spec:
  selector:
    matchLabels: {{ include "keybridge-gateway.selector" $ }}
  podMetricsEndpoints:
    - port: metrics
      {{- include "keybridge-gateway.given" (pick . "interval" "scrapeTimeout" "relabelings" "metricRelabelings") | indent 6 }}
{{- end }}
{{- end }}
