apiVersion: v2
name: keybridge-gateway
description: Replicas of keybridge's gateway, which give workloads a fixed address
version: 0.3.0
kubeVersion: ">=1.30.0-0"
