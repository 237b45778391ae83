apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  # A direct tunnel has its key to itself, so there is one replica, and the old pod goes before the new comes. See shared.yaml for more.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
      annotations:
        keybridge/secret: vpn
    spec:
      containers:
        - name: web
          image: busybox
          command: [httpd, -f, -p, "8080"]
