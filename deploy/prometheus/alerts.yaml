groups:
  - name: keybridge
    rules:
      - alert: KeybridgeTunnelDown
        expr: keybridge_tunnel_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.workload }} has no tunnel: its engine is dead or its secret deleted"
      - alert: KeybridgeGatewaySilent
        expr: keybridge_tunnel_answering == 0 and ignoring (engine) keybridge_tunnel_up == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway of {{ $labels.workload }} does not answer"
      - alert: KeybridgeTunnelKeepsMoving
        expr: increase(keybridge_tunnel_moves_total[1h]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.workload }} has moved to another server more than five times in an hour"
      - alert: KeybridgeAttachmentFlagged
        expr: keybridge_attachment_flag{flag=~"no-kill-switch|no-frame-filter|narrowed|no-secret|no-masquerade|key-reused|damaged|mtu-too-large|no-status|no-agent|no-forwarder|no-forwarded-port|not-enrolled"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.container_id }} is flagged {{ $labels.flag }}; run keybridgectl doctor"
      - alert: KeybridgePacketsStopped
        expr: rate(keybridge_tunnel_stopped_packets_total[10m]) > 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.workload }} keeps trying to send around its tunnel"
      - alert: KeybridgeStoreFailing
        expr: increase(keybridge_store_fetches_total{outcome=~"unreachable|denied|error"}[15m]) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Fetches from the {{ $labels.store }} store end as {{ $labels.outcome }}; new workloads cannot start"
      - alert: KeybridgeSyncStalled
        expr: time() - keybridge_sync_last_timestamp_seconds > 1800
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} has not finished a sync for half an hour"

  - name: keybridge-gateway
    rules:
      - alert: KeybridgeGatewayIsNearlyFull
        expr: keybridge_gateway_free_addresses < on (instance) 0.1 * sum by (instance) (keybridge_gateway_leases)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The gateway {{ $labels.instance }} has few addresses left; widen its subnets.
      - alert: KeybridgeGatewayCannotEnrol
        expr: increase(keybridge_gateway_enrolments_total{outcome=~"disk|datapath|profile-full|subnet-exhausted"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The gateway {{ $labels.instance }} refuses valid tickets ({{ $labels.outcome }}); see its log.
      - alert: KeybridgeGatewayHasNoActiveReplica
        expr: max by (job, profile) (keybridge_gateway_serving) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica has the source of the profile {{ $labels.profile }}; see to what moves the addresses.
      - alert: KeybridgeTicketExpiresSoon
        expr: min by (job, profile, ticket) (keybridge_gateway_ticket_expiry_timestamp_seconds) - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: The ticket {{ $labels.ticket }} expires within two weeks; declare a new one, and store it in its place.
