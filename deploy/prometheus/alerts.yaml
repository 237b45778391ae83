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
        # An idle tunnel has old handshakes too, so this asks for one that is sending.
        expr: rate(keybridge_tunnel_sent_bytes_total[5m]) > 0 and rate(keybridge_tunnel_received_bytes_total[5m]) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The gateway of {{ $labels.workload }} does not answer"
      - alert: KeybridgeAttachmentFlagged
        expr: keybridge_attachment_flag{flag=~"no-kill-switch|no-masquerade|key-reused|damaged"} == 1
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
