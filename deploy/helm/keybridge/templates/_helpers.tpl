{{- define "keybridge.image" -}}
{{ .Values.image.repository }}{{ with .Values.image.tag }}:{{ . }}{{ end }}
{{- end }}

{{- define "keybridge.pullSecrets" -}}
{{- with .Values.image.pullSecrets }}
      imagePullSecrets:
{{- range . }}
        - name: {{ . | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "keybridge.paths" -}}
{{- $presets := dict "" (dict)
  "k3s" (dict "cniBin" "/var/lib/rancher/k3s/data/cni" "cniConf" "/var/lib/rancher/k3s/agent/etc/cni/net.d")
  "rke2" (dict)
  "gke" (dict "cniBin" "/home/kubernetes/bin")
  "talos" (dict "config" "/var/lib/keybridge") }}
{{- if not (hasKey $presets .Values.preset) }}{{ fail "preset must be k3s, rke2, gke, talos or empty" }}{{ end }}
{{- $usual := dict "cniBin" "/opt/cni/bin" "cniConf" "/etc/cni/net.d" "config" "/etc/keybridge" "netns" "/run/netns" }}
{{- merge (deepCopy .Values.paths) (get $presets .Values.preset) $usual | toJson }}
{{- end }}
