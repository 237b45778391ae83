apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: keybridge-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: keybridge-webhook}
---
# The webhook fills this with its certificate.
apiVersion: v1
kind: Secret
metadata:
  name: keybridge-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
---
apiVersion: v1
kind: Service
metadata:
  name: keybridge-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
spec:
  selector: {app.kubernetes.io/name: keybridge-webhook}
  ports:
    - {name: webhook, port: 443, targetPort: 9443}
    - {name: metrics, port: 8080, targetPort: 8080}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: keybridge-webhook
  labels:
    app.kubernetes.io/component: webhook
    app.kubernetes.io/instance: keybridge
    app.kubernetes.io/name: keybridge-webhook
    app.kubernetes.io/part-of: keybridge
  namespace: keybridge-system
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: keybridge-webhook}
  template:
    metadata:
      labels:
        app.kubernetes.io/component: webhook
        app.kubernetes.io/instance: keybridge
        app.kubernetes.io/name: keybridge-webhook
        app.kubernetes.io/part-of: keybridge
      annotations:
        checksum/config: 3bb0807ada97
    spec:
      serviceAccountName: keybridge-webhook
      nodeSelector: {"kubernetes.io/os":"linux"}
      priorityClassName: "system-cluster-critical"
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {app.kubernetes.io/name: keybridge-webhook}
      # It needs no tunnel, and a new cluster's nodes all have the taint.
      tolerations:
        - {key: keybridge/not-ready, operator: Exists}
        - {key: startup-taint.cluster-autoscaler.kubernetes.io/keybridge, operator: Exists}
      containers:
        - name: webhook
          image: keybridge
          command:
            - /keybridge-webhook
            - --policy=/config/policy.json
            - --namespace=keybridge-system
            - --runtime-classes=$(RUNTIME_CLASSES)
            - --allow-net-admin=$(ALLOW_NET_ADMIN)
            - --guard-image=$(GUARD_IMAGE)
            - --port=9443
            - --metrics=:8080
            - --health=:8081
          env:
            - {name: GUARD_IMAGE, value: "keybridge"}
            - name: RUNTIME_CLASSES
              valueFrom: {configMapKeyRef: {name: keybridge, key: RUNTIME_CLASSES}}
            - name: ALLOW_NET_ADMIN
              valueFrom: {configMapKeyRef: {name: keybridge, key: ALLOW_NET_ADMIN}}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: metrics, containerPort: 8080}
          readinessProbe:
            httpGet: {port: 8081, path: /readyz}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {port: 8081, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {"requests":{"cpu":"10m","memory":"64Mi"}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: config
          configMap: {name: keybridge}
