{{- define "keybridge.image" -}}
{{- with .Values.image }}{{ .repository }}{{ with .tag }}:{{ . }}{{ end }}{{ with .digest }}@{{ . }}{{ end }}{{ end }}
{{- end }}

{{- /* The names, as a JSON list. */}}
{{- define "keybridge.pullSecrets" -}}
{{- $names := list }}
{{- range concat (.Values.image.pullSecrets | default list) (.Values.imagePullSecrets | default list) }}
{{- if kindIs "map" . }}{{ $names = append $names .name }}{{ else }}{{ $names = append $names . }}{{ end }}
{{- end }}
{{- uniq $names | toJson }}
{{- end }}

{{- define "keybridge.paths" -}}
{{- $presets := dict "" (dict)
  "k3s" (dict "cniBin" "/var/lib/rancher/k3s/data/cni" "cniConf" "/var/lib/rancher/k3s/agent/etc/cni/net.d")
  "rke2" (dict)
  "gke" (dict "cniBin" "/home/kubernetes/bin")
  "talos" (dict "config" "/var/lib/keybridge") }}
{{- $usual := dict "cniBin" "/opt/cni/bin" "cniConf" "/etc/cni/net.d" "config" "/etc/keybridge" "netns" "/run/netns" }}
{{- merge (deepCopy .Values.paths) (get $presets .Values.preset) $usual | toJson }}
{{- end }}

{{- /* Takes the root, the component, and further labels. The selectors go by the name alone, which no other label overrides. */}}
{{- define "keybridge.labels" -}}
{{- $root := index . 0 }}
{{- $component := index . 1 }}
{{- $labels := dict
  "app.kubernetes.io/name" (eq $component "webhook" | ternary "keybridge-webhook" "keybridge")
  "app.kubernetes.io/component" $component
  "app.kubernetes.io/instance" $root.Release.Name
  "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- range append (slice . 2) $root.Values.commonLabels }}{{ $labels = merge $labels (. | default dict) }}{{ end }}
{{- $usual := dict "app.kubernetes.io/part-of" "keybridge" "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") }}
{{- with $root.Values.image.tag }}
{{- $_ := set $usual "app.kubernetes.io/version" (toString . | splitList "@" | first | trunc 63 | trimAll "_.-") }}
{{- end }}
{{- merge $labels $usual | toYaml }}
{{- end }}

{{- /* Takes the root, the component and the object's name. */}}
{{- define "keybridge.clusterMetadata" -}}
metadata:
  name: {{ index . 2 }}
  labels:
    {{- include "keybridge.labels" (slice . 0 2) | nindent 4 }}
{{- end }}

{{- define "keybridge.metadata" -}}
{{ include "keybridge.clusterMetadata" . }}
  namespace: {{ (first .).Release.Namespace }}
{{- end }}

{{- /* Writes those of a map's keys that have a value. */}}
{{- define "keybridge.given" -}}
{{- range $key, $value := . }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- /* Writes the items of a list, to follow others. */}}
{{- define "keybridge.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "keybridge.imagePullSecrets" -}}
{{- with include "keybridge.pullSecrets" . | fromJsonArray }}
imagePullSecrets:
{{- range . }}
  - name: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{- /* A regular expression for a word with one letter added, changed, left out, or swapped with the next. */}}
{{- define "keybridge.typos" -}}
{{- $typos := list }}
{{- range $i, $letter := splitList "" . }}
{{- $before := substr 0 $i $ }}
{{- $after := substr (add1 $i | int) -1 $ }}
{{- $typos = append $typos (printf "%s.?%s?%s" $before $letter $after) }}
{{- if $after }}{{ $typos = append $typos (print $before (trunc 1 $after) $letter (substr 1 -1 $after)) }}{{ end }}
{{- end }}
{{- printf "(%s|%s.)" (join "|" $typos) . }}
{{- end }}

{{- /* A regular expression for the keys that were meant to be keybridge/NAME, such as keybridge.io/NAME or keybrige_NAME. */}}
{{- define "keybridge.nearKey" -}}
(?i)(^|[.]){{ include "keybridge.typos" "keybridge" }}([^/]*[/._-])?{{ include "keybridge.typos" . }}(-?name)?$
{{- end }}
