# Values for deploy/helm/keybridge-gateway, beside gateway.json: two replicas on labelled nodes, between which keepalived moves both addresses.
nodeSelector:
  keybridge/gateway: "true"
keepalived:
  enabled: true
  image: registry.example.net/keepalived:2
  interface: eth0
  addresses:
    - 203.0.113.9/32  # The endpoint's. The chart adds each profile's source.
