{{- $paths := include "keybridge.paths" . | fromJson }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "keybridge.metadata" (list . "node" "keybridge") }}
spec:
  {{- include "keybridge.given" (dict "updateStrategy" .Values.updateStrategy) | indent 2 }}
  selector:
    matchLabels: {app.kubernetes.io/name: keybridge}
  template:
    metadata:
      labels:
        {{- include "keybridge.labels" (list . "node" .Values.podLabels) | nindent 8 }}
      annotations:
        {{- $checksum := list .Values.clusterCIDRs .Values.clusterDNS .Values.chain .Values.uninstall | toJson | sha256sum | trunc 12 }}
        {{- $annotations := dict "checksum/config" $checksum "kubectl.kubernetes.io/default-container" "agent" }}
        {{- merge $annotations (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: keybridge-agent
      hostNetwork: true
      # The installer finds the cluster's resolver and domain in the resolv.conf that this gives it.
      dnsPolicy: ClusterFirstWithHostNet
      {{- if .Values.agent.revive }}
      # A worker that the agent revives must outlive it, and so cannot be in its PID namespace.
      hostPID: true
      {{- end }}
      {{- include "keybridge.given" (dict
        "priorityClassName" .Values.priorityClassName
        "nodeSelector" .Values.nodeSelector
        "tolerations" .Values.tolerations
        "securityContext" .Values.podSecurityContext
        "affinity" .Values.affinity) | indent 6 }}
      {{- include "keybridge.imagePullSecrets" . | indent 6 }}
      containers:
        - name: install
          image: {{ include "keybridge.image" . }}
          {{- include "keybridge.given" (dict "imagePullPolicy" .Values.image.pullPolicy "args" .Values.install.extraArgs) | indent 10 }}
          command:
            - /keybridgectl
            - install
            - --policy=/config/policy.json
            - --config-dir={{ $paths.config }}
            - --token-account=keybridge-node
            {{- if (.Values.nodeTicket).secretName }}
            - --node-tickets=/node-tickets
            {{- end }}
            - --cluster-cidrs=$(CLUSTER_CIDRS)
            - --cluster-dns=$(CLUSTER_DNS)
            - --chain=$(CHAIN)
            - --uninstall=$(UNINSTALL)
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- range list "CLUSTER_CIDRS" "CLUSTER_DNS" "CHAIN" "UNINSTALL" }}
            - name: {{ . }}
              valueFrom: {configMapKeyRef: {name: keybridge, key: {{ . }} }}
            {{- end }}
            {{- include "keybridge.items" .Values.install.extraEnv | indent 12 }}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9763, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.install.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            # The folder of plugins may belong to another user.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            {{- if (.Values.nodeTicket).secretName }}
            - {name: node-tickets, mountPath: /node-tickets, readOnly: true}
            {{- end }}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: etc, mountPath: {{ $paths.config }} }
            - {name: state, mountPath: /run/keybridge}
            - {name: cgroup, mountPath: /sys/fs/cgroup}
            {{- include "keybridge.items" .Values.install.extraVolumeMounts | indent 12 }}
        - name: agent
          image: {{ include "keybridge.image" . }}
          {{- include "keybridge.given" (dict "imagePullPolicy" .Values.image.pullPolicy "args" .Values.agent.extraArgs) | indent 10 }}
          command:
            - /keybridgectl
            - agent
            - --kubernetes-node=$(NODE_NAME)
            {{- if .Values.podMonitor.enabled }}
            - --listen=:9762
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: KEYBRIDGE_REVIVE, value: {{ .Values.agent.revive | quote }} }
            {{- include "keybridge.items" .Values.agent.extraEnv | indent 12 }}
          {{- if .Values.podMonitor.enabled }}
          ports:
            - {name: metrics, containerPort: 9762}
          {{- end }}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9762, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.agent.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.agent.revive }}
            # To open /dev/net/tun, to start a process in a cgroup of the node's, and to make and remove hubs.
            privileged: true
            {{- else }}
            # To enter a pod's network namespace, set its tunnel, ping through it, and serve its status port.
            capabilities: {drop: [ALL], add: [SYS_ADMIN, NET_ADMIN, NET_RAW, NET_BIND_SERVICE]}
            {{- end }}
          volumeMounts:
            - {name: cni-bin, mountPath: /opt/cni/bin, readOnly: true}
            - {name: cni-conf, mountPath: /etc/cni/net.d, readOnly: true}
            - {name: etc, mountPath: {{ $paths.config }}, readOnly: true}
            # The hubs' namespaces are mounted there.
            - {name: state, mountPath: /run/keybridge, mountPropagation: HostToContainer}
            - {name: cgroup, mountPath: /sys/fs/cgroup}
            # The agent looks up the tunnels' endpoints as the plugin does, and the cluster's resolver must not see them.
            - {name: resolv-conf, mountPath: /etc/resolv.conf, readOnly: true}
            - {name: netns, mountPath: {{ $paths.netns }}, mountPropagation: HostToContainer}
            {{- if eq $paths.netns "/run/netns" }}
            # Runtimes use both names, and the image has no link from one to the other.
            - {name: netns, mountPath: /var/run/netns, mountPropagation: HostToContainer}
            {{- end }}
            {{- include "keybridge.items" .Values.agent.extraVolumeMounts | indent 12 }}
      volumes:
        - name: config
          configMap: {name: keybridge}
        {{- with (.Values.nodeTicket).secretName }}
        # Without it, only the pods that name a profile fail to start.
        - name: node-tickets
          secret: {secretName: {{ quote . }}, defaultMode: 0400, optional: true}
        {{- end }}
        - name: cni-bin
          hostPath: {path: {{ $paths.cniBin }}, type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: {{ $paths.cniConf }}, type: DirectoryOrCreate}
        - name: etc
          hostPath: {path: {{ $paths.config }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /run/keybridge, type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: resolv-conf
          hostPath: {path: /etc/resolv.conf, type: File}
        - name: netns
          hostPath: {path: {{ $paths.netns }}, type: DirectoryOrCreate}
        {{- include "keybridge.items" .Values.extraVolumes | indent 8 }}
