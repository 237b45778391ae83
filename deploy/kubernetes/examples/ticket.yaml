# The Secret "billing" holds a ticket, so any number of replicas share it, and they can roll.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: billing
spec:
  replicas: 3
  selector:
    matchLabels: {app: billing}
  template:
    metadata:
      labels: {app: billing}
      annotations:
        keybridge/secret: billing
        keybridge/readiness: "true"
    spec:
      containers:
        - name: billing
          image: busybox
          command: [sleep, infinity]
