# The gateway admits these pods by their namespace and service account, so they need no Secret.
# They have no keybridge/readiness: an outage of the gateway would take every replica out of its Service at once.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: billing
---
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
        keybridge/secret: profile:billing
    spec:
      serviceAccountName: billing
      terminationGracePeriodSeconds: 1  # sleep does not end on SIGTERM.
      containers:
        - name: billing
          image: busybox
          imagePullPolicy: IfNotPresent
          command: [sleep, infinity]
