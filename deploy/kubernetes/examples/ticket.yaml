# The Secret "billing" holds a ticket, so any number of replicas share it, and they can roll.
# It has no keybridge/readiness: an outage of the gateway would take every replica out of its Service at once.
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
    spec:
      containers:
        - name: billing
          image: busybox
          command: [sleep, infinity]
