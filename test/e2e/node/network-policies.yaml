# kube-network-policies, from the image that the test makes.
apiVersion: v1
kind: List
items:
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: kube-network-policies, namespace: kube-system}}
  - apiVersion: rbac.authorization.k8s.io/v1
    kind: ClusterRoleBinding
    metadata: {name: kube-network-policies}
    roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
    subjects: [{kind: ServiceAccount, name: kube-network-policies, namespace: kube-system}]
  - apiVersion: apps/v1
    kind: DaemonSet
    metadata: {name: kube-network-policies, namespace: kube-system}
    spec:
      selector: {matchLabels: {app: kube-network-policies}}
      template:
        metadata: {labels: {app: kube-network-policies}}
        spec:
          serviceAccountName: kube-network-policies
          hostNetwork: true
          containers:
            - name: main
              image: localhost/kube-network-policies:test
              command: [/cmd, --disable-nri, --hostname-override=node-1]
              securityContext: {privileged: true}
