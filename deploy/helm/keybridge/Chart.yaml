apiVersion: v2
name: keybridge
description: A CNI plugin that gives a pod its own WireGuard tunnel, behind a kill switch
version: 0.3.0
kubeVersion: ">=1.30.0-0"
