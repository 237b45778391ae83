apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  # One key serves one live pod, so there is one replica, and the old pod goes before the new comes.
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
