apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: keybridge
  namespace: keybridge-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: keybridge}
  template:
    metadata:
      labels: {app.kubernetes.io/name: keybridge}
    spec:
      serviceAccountName: keybridge-node
      hostNetwork: true
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      containers:
        - name: install
          image: keybridge
          command:
            - /keybridgectl
            - install
            - --policy=/config/policy.json
            - --cluster-cidrs=$(CLUSTER_CIDRS)
            - --chain=$(CHAIN)
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: CLUSTER_CIDRS
              valueFrom: {configMapKeyRef: {name: keybridge, key: CLUSTER_CIDRS}}
            - name: CHAIN
              valueFrom: {configMapKeyRef: {name: keybridge, key: CHAIN}}
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9763, path: /readyz}
            periodSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: cni-bin, mountPath: /opt/cni/bin}
            - {name: cni-conf, mountPath: /etc/cni/net.d}
            - {name: etc, mountPath: /etc/keybridge}
        - name: agent
          image: keybridge
          command: [/keybridgectl, agent]
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 9762, path: /healthz}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            readOnlyRootFilesystem: true
            # To enter a pod's network namespace, set its tunnel, ping through it, and serve its status port.
            capabilities: {drop: [ALL], add: [SYS_ADMIN, NET_ADMIN, NET_RAW, NET_BIND_SERVICE]}
          volumeMounts:
            - {name: etc, mountPath: /etc/keybridge, readOnly: true}
            - {name: state, mountPath: /run/keybridge}
            # Runtimes use both names, and the image has no link from one to the other.
            - {name: netns, mountPath: /run/netns, mountPropagation: HostToContainer}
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
        - name: netns
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
