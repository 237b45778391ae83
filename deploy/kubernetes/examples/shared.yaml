# The replicas on each node share the tunnel of that node's Secret, such as vpn-node-1. So they can roll.
# The operator must have set policy.allowAlso.share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fetcher
spec:
  replicas: 3
  selector:
    matchLabels: {app: fetcher}
  template:
    metadata:
      labels: {app: fetcher}
      annotations:
        keybridge/secret: vpn-{node}
        keybridge/share: "true"
    spec:
      containers:
        - name: fetcher
          image: busybox
          command: [sleep, infinity]
