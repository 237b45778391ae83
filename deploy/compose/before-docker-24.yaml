# Docker before 24 has no annotations. Lay this over compose.yaml, with "environment": true in /etc/keybridge/runtime.json.
services:
  app:
    annotations: !reset {}
    environment:
      KEYBRIDGE_SECRET: vpn
      KEYBRIDGE_WAIT: 10s
