{{- define "keybridge-gateway.name" -}}
{{- contains "keybridge-gateway" .Release.Name | ternary .Release.Name (printf "%s-gateway" .Release.Name) }}
{{- end }}

{{- define "keybridge-gateway.selector" -}}
{{- dict "app.kubernetes.io/name" "keybridge-gateway" "app.kubernetes.io/instance" .Release.Name | toJson }}
{{- end }}

{{- /* Takes the root, and further labels. None overrides the selector's. */}}
{{- define "keybridge-gateway.labels" -}}
{{- $root := first . }}
{{- $labels := include "keybridge-gateway.selector" $root | fromJson }}
{{- $_ := set $labels "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- range append (rest .) $root.Values.commonLabels }}{{ $labels = merge $labels (. | default dict) }}{{ end }}
{{- $usual := dict "app.kubernetes.io/component" "gateway" "app.kubernetes.io/part-of" "keybridge"
  "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") }}
{{- with $root.Values.image.tag }}
{{- $_ := set $usual "app.kubernetes.io/version" (toString . | splitList "@" | first | trunc 63 | trimAll "_.-") }}
{{- end }}
{{- merge $labels $usual | toJson }}
{{- end }}

{{- /* Takes what the labels do. */}}
{{- define "keybridge-gateway.metadata" -}}
metadata:
  name: {{ include "keybridge-gateway.name" (first .) }}
  namespace: {{ (first .).Release.Namespace }}
  labels: {{ include "keybridge-gateway.labels" . }}
{{- end }}

{{- /* Writes those of a map's keys that have a value. */}}
{{- define "keybridge-gateway.given" -}}
{{- range $key, $value := . }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "keybridge-gateway.keepalived" -}}
global_defs {
    script_user root
    enable_script_security
    vrrp_version 3
}
vrrp_script gateway {
    script "{{ .Values.keepalived.check }} http://127.0.0.1:{{ .Values.metricsPort }}/healthz"
    interval 1
    timeout 3
    fall 2
    rise 2
}
vrrp_instance keybridge {
    interface {{ .Values.keepalived.interface }}
    virtual_router_id {{ .Values.keepalived.virtualRouterID }}
    advert_int 1
    state BACKUP
    nopreempt
    garp_master_refresh 10
    {{- /* keepalived ignores an address in virtual_ipaddress that is of another family than the first. */}}
    {{- $addresses := .Values.keepalived.addresses }}
    {{- $otherFamily := list }}
    virtual_ipaddress {
    {{- range $addresses }}
    {{- if eq (contains ":" .) (contains ":" (first $addresses)) }}
        {{ . }}
    {{- else }}{{ $otherFamily = append $otherFamily . }}{{ end }}
    {{- end }}
    }
    {{- with $otherFamily }}
    virtual_ipaddress_excluded {
    {{- range . }}
        {{ . }}
    {{- end }}
    }
    {{- end }}
    track_script {
        gateway
    }
}
{{- end }}
