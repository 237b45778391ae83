# The cluster's resolver, and a plain pod behind each kind of Service.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: coredns, namespace: kube-system}}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: coredns}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
    subjects: [{kind: ServiceAccount, name: coredns, namespace: kube-system}]
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: coredns, namespace: kube-system}
    data:
      Corefile: |
        . {
          log
          kubernetes cluster.local
          forward . /etc/resolv.conf
        }
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: coredns, namespace: kube-system}
    spec:
      selector: {matchLabels: {app: coredns}}
      template:
        metadata: {labels: {app: coredns}}
        spec:
          serviceAccountName: coredns
          dnsPolicy: Default
          volumes: [{name: config, configMap: {name: coredns}}]
          containers:
            - {name: coredns, image: "localhost/coredns:test", args: [-conf, /config/Corefile], volumeMounts: [{name: config, mountPath: /config}]}
  - apiVersion: v1
    kind: Service
    metadata: {name: kube-dns, namespace: kube-system}
    spec: {clusterIP: 10.96.0.10, selector: {app: coredns}, ports: [{name: udp, port: 53, protocol: UDP}, {name: tcp, port: 53}]}
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {name: backend, namespace: default}
    spec:
      selector: {matchLabels: {app: backend}}
      template:
        metadata: {labels: {app: backend}}
        spec:
          terminationGracePeriodSeconds: 0
          containers: [{name: main, image: busybox, imagePullPolicy: Never, command: [nc, -ll, -p, "80", -e, echo, backend]}]
  - {apiVersion: v1, kind: Service, metadata: {name: backend, namespace: default}, spec: {selector: {app: backend}, ports: [{port: 80}]}}
  - {apiVersion: v1, kind: Service, metadata: {name: headless, namespace: default}, spec: {clusterIP: None, selector: {app: backend}, ports: [{port: 80}]}}
  - apiVersion: v1
    kind: Service
    metadata: {name: web, namespace: default}
    spec: {type: NodePort, selector: {app: web}, ports: [{port: 8080, nodePort: 30080}]}
