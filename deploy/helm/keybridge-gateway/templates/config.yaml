{{- include "keybridge-gateway.check" . }}
{{- $metrics := printf "%s:%d" (.Values.podMonitor.enabled | ternary "" "127.0.0.1") (int .Values.metricsPort) }}
{{- $own := dict "identityFile" "/identity/identity" "stateDir" "/state" "secretsDir" "/secrets" "metrics" $metrics }}
apiVersion: v1
kind: ConfigMap
{{ include "keybridge-gateway.metadata" (list .) }}
data:
  gateway.json: |
    {{- merge $own .Values.config | toPrettyJson | nindent 4 }}
  {{- if .Values.keepalived.enabled }}
  keepalived.conf: |
    {{- include "keybridge-gateway.keepalived" . | nindent 4 }}
  {{- end }}
