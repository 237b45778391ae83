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

{{- /* The addresses that move, as a JSON list: the given ones or else the endpoint's, and each source that a replica must have. */}}
{{- define "keybridge-gateway.addresses" -}}
{{- $config := .Values.config }}
{{- $addresses := .Values.keepalived.addresses | default list }}
{{- $needed := list }}
{{- $host := regexReplaceAll `^\[|\]?:\d+$` ($config.endpoint | default "") "" }}
{{- if $config.activeAddress }}
{{- $needed = list $config.activeAddress }}
{{- else if and (not $addresses) (regexMatch `^[\d.]+$|:` $host) }}
{{- $needed = list $host }}
{{- end }}
{{- range $config.profiles }}
{{- if dig "requireSource" (dig "requireSource" true $config) . }}{{ $needed = concat $needed (.source | default list) }}{{ end }}
{{- end }}
{{- $present := list }}
{{- range $addresses }}{{ $present = append $present (splitList "/" . | first | lower) }}{{ end }}
{{- range uniq $needed }}
{{- if not (has (lower .) $present) }}{{ $addresses = append $addresses (printf "%s/%d" . (contains ":" . | ternary 128 32)) }}{{ end }}
{{- end }}
{{- if and .Values.keepalived.enabled (not $addresses) }}
{{- fail "keepalived has no address to move: put the endpoint's into keepalived.addresses" }}
{{- end }}
{{- toJson $addresses }}
{{- end }}

{{- /* Fails on what the gateway would refuse, and the schema cannot see. */}}
{{- define "keybridge-gateway.check" -}}
{{- $hashes := dict }}
{{- range $kind, $owners := pick .Values.config "profiles" "clusters" }}
{{- range $name, $owner := $owners }}
{{- $place := printf "config.%s.%s" $kind $name }}
{{- $sources := $owner.source | default list }}
{{- if and (eq (len $sources) 2) (eq (contains ":" (first $sources)) (contains ":" (last $sources))) }}
{{- fail (printf "%s.source may have one address for each family" $place) }}
{{- end }}
{{- range $ticket, $entry := $owner.tickets }}
{{- with get $hashes (lower $entry.sha256) }}
{{- fail (printf "%s: the ticket %s has the sha256 of %s: keep one" $place $ticket .) }}
{{- end }}
{{- $_ := set $hashes (lower $entry.sha256) $ticket }}
{{- with $entry.expires }}
{{- if (toDate (contains "T" . | ternary "2006-01-02T15:04:05Z07:00" "2006-01-02") .).IsZero }}
{{- fail (printf "%s: the ticket %s expires on a day that does not exist: write it as in 2028-01-31" $place $ticket) }}
{{- end }}
{{- end }}
{{- end }}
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
    {{- $addresses := include "keybridge-gateway.addresses" . | fromJsonArray }}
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
