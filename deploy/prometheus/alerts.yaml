# Alert rules for nodes and gateways. docs/alerts.md has the cure for each.
groups:
  - name: keybridge
    rules:
      - record: keybridge:agents:count
        expr: count(keybridge_sync_problems)
      - alert: KeybridgeTunnelDown
        expr: keybridge_tunnel_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.workload }} has no tunnel, because its engine is dead or its secret is deleted."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgetunneldown
      - alert: KeybridgeGatewaySilent
        expr: keybridge_tunnel_answering == 0 and ignoring (engine) keybridge_tunnel_up == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The server of {{ $labels.workload }} does not answer."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewaysilent
      - alert: KeybridgeTunnelKeepsMoving
        expr: increase(keybridge_tunnel_moves_total[1h]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.workload }} has failed over more than five times in an hour."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgetunnelkeepsmoving
      - alert: KeybridgeAttachmentFlagged
        expr: keybridge_attachment_flag{flag=~"no-kill-switch|no-frame-filter|narrowed|no-secret|no-masquerade|key-reused|damaged|mtu-too-large|no-status|no-agent|no-forwarder|no-forwarded-port|not-enrolled"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.container_id }} is flagged {{ $labels.flag }}."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeattachmentflagged
      - alert: KeybridgePacketsStopped
        expr: rate(keybridge_tunnel_stopped_packets_total[10m]) > 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.workload }} keeps trying to send around its tunnel."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgepacketsstopped
      - alert: KeybridgeStoreFailing
        expr: increase(keybridge_store_fetches_total{outcome=~"unreachable|denied|error"}[15m]) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Fetches from the {{ $labels.store }} store end as {{ $labels.outcome }}, so new workloads cannot start."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgestorefailing
      - alert: KeybridgeSyncStalled
        expr: time() - keybridge_sync_last_timestamp_seconds > 1800
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} has not finished a sync for half an hour."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgesyncstalled
      - alert: KeybridgeAgentDown
        expr: |
          up == 0 and on (job, instance)
          (up{job=~"(.*/)?keybridge"} or last_over_time(keybridge_sync_problems[1h]))
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer, so its tunnels have no failover and no alerts."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeagentdown
      - alert: KeybridgeAgentsAbsent
        expr: last_over_time(keybridge:agents:count[7d]) unless keybridge:agents:count
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No agent is scraped any more."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeagentsabsent

  - name: keybridge-gateway
    rules:
      - record: gateway:keybridge_gateway_replicas:count
        expr: count by (gateway) (group by (gateway, instance) (keybridge_gateway_info))
      - alert: KeybridgeGatewayDown
        expr: |
          last_over_time(gateway:keybridge_gateway_replicas:count[7d]) unless gateway:keybridge_gateway_replicas:count
          or max by (job) (up{job=~"(.*/)?keybridge-gateway"}) == 0 unless on () last_over_time(gateway:keybridge_gateway_replicas:count[7d])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No replica of the gateway {{ or $labels.gateway $labels.job }} answers."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewaydown
      - alert: KeybridgeGatewayHasOneReplica
        expr: gateway:keybridge_gateway_replicas:count == 1 and max_over_time(gateway:keybridge_gateway_replicas:count[7d]) > 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.gateway }} has only one replica left."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayhasonereplica
      - alert: KeybridgeGatewayHasNoActiveReplica
        expr: max by (job, profile) (keybridge_gateway_serving) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No replica has the source of the profile {{ $labels.profile }}."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayhasnoactivereplica
      - alert: KeybridgeGatewayReplicasDiffer
        expr: count by (gateway) (group by (gateway, fingerprint, config_hash) (keybridge_gateway_info)) > 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The replicas of {{ $labels.gateway }} have different files, so a takeover can bring revoked access back."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayreplicasdiffer
      - alert: KeybridgeGatewayReloadFailed
        expr: keybridge_gateway_reload_failed == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot apply its file, and still allows what the file has taken away."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayreloadfailed
      - alert: KeybridgeGatewayNeedsRestart
        expr: keybridge_gateway_restart_needed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The file of the gateway {{ $labels.instance }} has a change that takes a restart."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayneedsrestart
      - alert: KeybridgePartnerDoesNotAnswer
        expr: |
          sum by (job, profile, destination) (increase(keybridge_gateway_unanswered_connections_total[5m])) >= 3
          > sum by (job, profile, destination) (increase(keybridge_gateway_connections_total[5m])) / 2
        labels: {severity: critical}
        annotations:
          summary: "Most connections of the profile {{ $labels.profile }} to {{ $labels.destination }} get no answer."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgepartnerdoesnotanswer
      - alert: KeybridgeProviderDown
        expr: keybridge_gateway_via_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The tunnel {{ $labels.via }} is down, so the traffic of its profiles is dropped."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeproviderdown
      - alert: KeybridgeNameDoesNotResolve
        expr: keybridge_gateway_name_stale == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot look up {{ $labels.name }}."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgenamedoesnotresolve
      - alert: KeybridgeConnectionLogIncomplete
        expr: increase(keybridge_gateway_unlogged_connections_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: "The gateway {{ $labels.instance }} has missed connections that it should log."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeconnectionlogincomplete
      - alert: KeybridgeGatewayIsNearlyFull
        expr: keybridge_gateway_free_addresses < on (instance) 0.1 * sum by (instance) (keybridge_gateway_leases)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The gateway {{ $labels.instance }} has few addresses left."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayisnearlyfull
      - alert: KeybridgeGatewayCannotEnrol
        expr: increase(keybridge_gateway_enrolments_total{outcome=~"disk|datapath|profile-full|subnet-exhausted"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} refuses valid tickets ({{ $labels.outcome }})."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewaycannotenrol
      - alert: KeybridgeTicketExpiresSoon
        expr: min by (job, profile, ticket) (keybridge_gateway_ticket_expiry_timestamp_seconds) - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The ticket {{ $labels.ticket }} expires within two weeks."
          runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeticketexpiressoon
