apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: keybridge
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: keybridge}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: node
        app.kubernetes.io/instance: keybridge
        app.kubernetes.io/name: keybridge
        app.kubernetes.io/part-of: keybridge
      annotations:
        checksum/config: ff91953dbd87
        kubectl.kubernetes.io/default-container: agent
    spec:
      serviceAccountName: keybridge-agent
      hostNetwork: true
      # The installer finds the cluster's resolver and domain in the resolv.conf that this gives it.
      dnsPolicy: ClusterFirstWithHostNet
      # A worker that the agent revives must outlive it, and so cannot be in its PID namespace.
      hostPID: true
      nodeSelector: {"kubernetes.io/os":"linux"}
      priorityClassName: "system-node-critical"
      securityContext: {"seLinuxOptions":{"type":"spc_t"}}
      tolerations: [{"operator":"Exists"}]
      containers:
        - name: install
          image: keybridge
          command:
            - /keybridgectl
            - install
            - --policy=/config/policy.json
            - --config-dir=/etc/keybridge
            - --token-account=keybridge-node
            - --cluster-cidrs=$(CLUSTER_CIDRS)
            - --cluster-dns=$(CLUSTER_DNS)
            - --chain=$(CHAIN)
            - --uninstall=$(UNINSTALL)
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: CLUSTER_CIDRS
              valueFrom: {configMapKeyRef: {name: keybridge, key: CLUSTER_CIDRS }}
            - name: CLUSTER_DNS
              valueFrom: {configMapKeyRef: {name: keybridge, key: CLUSTER_DNS }}
            - name: CHAIN
              valueFrom: {configMapKeyRef: {name: keybridge, key: CHAIN }}
            - name: UNINSTALL
              valueFrom: {configMapKeyRef: {name: keybridge, key: UNINSTALL }}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9763, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {"requests":{"cpu":"10m","memory":"32Mi"}}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            # The folder of plugins may belong to another user.
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: etc, mountPath: /etc/keybridge}
            - {name: state, mountPath: /run/keybridge}
            - {name: cgroup, mountPath: /sys/fs/cgroup}
        - name: agent
          image: keybridge
          command:
            - /keybridgectl
            - agent
            - --kubernetes-node=$(NODE_NAME)
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: KEYBRIDGE_REVIVE, value: "true"}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9762, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {"requests":{"cpu":"10m","memory":"32Mi"}}
          securityContext:
            readOnlyRootFilesystem: true
            # To open /dev/net/tun, to start a process in a cgroup of the node's, and to make and remove hubs.
            privileged: true
          volumeMounts:
            - {name: cni-bin, mountPath: /opt/cni/bin, readOnly: true}
            - {name: cni-conf, mountPath: /etc/cni/net.d, readOnly: true}
            - {name: etc, mountPath: /etc/keybridge, readOnly: true}
            # The hubs' namespaces are mounted there.
            - {name: state, mountPath: /run/keybridge, mountPropagation: HostToContainer}
            - {name: cgroup, mountPath: /sys/fs/cgroup}
            # The agent looks up the tunnels' endpoints as the plugin does, and the cluster's resolver must not see them.
            - {name: resolv-conf, mountPath: /etc/resolv.conf, readOnly: true}
            - {name: netns, mountPath: /run/netns, mountPropagation: HostToContainer}
            # Runtimes use both names, and the image has no link from one to the other.
            - {name: netns, mountPath: /var/run/netns, mountPropagation: HostToContainer}
      volumes:
        - name: config
          configMap: {name: keybridge}
        - name: cni-bin
          hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}
        - name: cni-conf
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        - name: etc
          hostPath: {path: /etc/keybridge, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: /run/keybridge, type: DirectoryOrCreate}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: resolv-conf
          hostPath: {path: /etc/resolv.conf, type: File}
        - name: netns
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
