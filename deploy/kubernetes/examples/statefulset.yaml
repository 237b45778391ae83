apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: crawler
spec:
  replicas: 3
  selector:
    matchLabels: {app: crawler}
  template:
    metadata:
      labels: {app: crawler}
      annotations:
        # The Secrets vpn-0, vpn-1 and vpn-2.
        keybridge/secret: vpn-{index}
    spec:
      containers:
        - name: crawler
          image: busybox
          command: [sleep, infinity]
