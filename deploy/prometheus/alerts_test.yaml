# For promtool test rules. Each case is quiet at first, and then fires.
rule_files: [alerts.yaml]
evaluation_interval: 15s
tests:
  - name: a dead tunnel
    interval: 1m
    input_series:
      - {series: 'keybridge_tunnel_up{workload="web"}', values: 1 0x9}
    alert_rule_test:
      - {alertname: KeybridgeTunnelDown, eval_time: 2m}
      - alertname: KeybridgeTunnelDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {workload: "web", severity: "critical"}
            exp_annotations:
              summary: "web has no tunnel, because its engine is dead or its secret is deleted."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgetunneldown

  - name: a silent server
    interval: 1m
    input_series:
      - {series: 'keybridge_tunnel_up{workload="web", engine="kernel"}', values: 1x9}
      - {series: 'keybridge_tunnel_answering{workload="web"}', values: 1 0x9}
    alert_rule_test:
      - {alertname: KeybridgeGatewaySilent, eval_time: 2m}
      - alertname: KeybridgeGatewaySilent
        eval_time: 4m
        exp_alerts:
          - exp_labels: {workload: "web", severity: "critical"}
            exp_annotations:
              summary: "The server of web does not answer."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewaysilent

  - name: a failover every minute
    interval: 1m
    input_series:
      - {series: 'keybridge_tunnel_moves_total{workload="web"}', values: 0+1x9}
    alert_rule_test:
      - {alertname: KeybridgeTunnelKeepsMoving, eval_time: 3m}
      - alertname: KeybridgeTunnelKeepsMoving
        eval_time: 8m
        exp_alerts:
          - exp_labels: {workload: "web", severity: "warning"}
            exp_annotations:
              summary: "web has failed over more than five times in an hour."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgetunnelkeepsmoving

  - name: a flag that stays
    interval: 1m
    input_series:
      - {series: 'keybridge_attachment_flag{container_id="c1", flag="narrowed"}', values: 1x20}
    alert_rule_test:
      - {alertname: KeybridgeAttachmentFlagged, eval_time: 10m}
      - alertname: KeybridgeAttachmentFlagged
        eval_time: 16m
        exp_alerts:
          - exp_labels: {container_id: "c1", flag: "narrowed", severity: "warning"}
            exp_annotations:
              summary: "c1 is flagged narrowed."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeattachmentflagged

  - name: packets at the kill switch
    interval: 1m
    input_series:
      - {series: 'keybridge_tunnel_stopped_packets_total{workload="web"}', values: 0+600x20}
    alert_rule_test:
      - {alertname: KeybridgePacketsStopped, eval_time: 5m}
      - alertname: KeybridgePacketsStopped
        eval_time: 15m
        exp_alerts:
          - exp_labels: {workload: "web", severity: "info"}
            exp_annotations:
              summary: "web keeps trying to send around its tunnel."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgepacketsstopped

  - name: a store that refuses the node
    interval: 1m
    input_series:
      - {series: 'keybridge_store_fetches_total{store="vault", outcome="denied"}', values: 0+1x30}
    alert_rule_test:
      - {alertname: KeybridgeStoreFailing, eval_time: 15m}
      - alertname: KeybridgeStoreFailing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {store: "vault", outcome: "denied", severity: "warning"}
            exp_annotations:
              summary: "Fetches from the vault store end as denied, so new workloads cannot start."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgestorefailing

  - name: no resync ends
    interval: 1m
    input_series:
      - {series: 'keybridge_sync_last_timestamp_seconds{instance="a"}', values: 0x60}
    alert_rule_test:
      - {alertname: KeybridgeSyncStalled, eval_time: 40m}
      - alertname: KeybridgeSyncStalled
        eval_time: 50m
        exp_alerts:
          - exp_labels: {instance: "a", severity: "warning"}
            exp_annotations:
              summary: "The agent on a has not finished a sync for half an hour."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgesyncstalled

  - name: an agent stops, under any name of its job
    interval: 1m
    input_series:
      - {series: 'up{job="nodes", instance="a"}', values: 1 1 0x9}
      - {series: 'keybridge_sync_problems{job="nodes", instance="a"}', values: 0 0 stale}
      - {series: 'up{job="nodes", instance="other"}', values: 0x9}
    alert_rule_test:
      - {alertname: KeybridgeAgentDown, eval_time: 3m}
      - alertname: KeybridgeAgentDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: "nodes", instance: "a", severity: "warning"}
            exp_annotations:
              summary: "The agent on a does not answer, so its tunnels have no failover and no alerts."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeagentdown

  - name: an agent has never answered
    interval: 1m
    input_series:
      - {series: 'up{job="keybridge", instance="a"}', values: 0x9}
    alert_rule_test:
      - {alertname: KeybridgeAgentDown, eval_time: 1m}
      - alertname: KeybridgeAgentDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: "keybridge", instance: "a", severity: "warning"}
            exp_annotations:
              summary: "The agent on a does not answer, so its tunnels have no failover and no alerts."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeagentdown

  - name: all agents leave the service discovery
    interval: 1m
    input_series:
      - {series: 'keybridge_sync_problems{instance="a"}', values: 0 0 stale}
    alert_rule_test:
      - {alertname: KeybridgeAgentsAbsent, eval_time: 3m}
      - alertname: KeybridgeAgentsAbsent
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: "critical"}
            exp_annotations:
              summary: "No agent is scraped any more."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeagentsabsent

  - name: both replicas vanish
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_info{gateway="gw:51820", instance="a", config_hash="1"}', values: 1 1 stale}
      - {series: 'keybridge_gateway_info{gateway="gw:51820", instance="b", config_hash="1"}', values: 1 1 1 stale}
    alert_rule_test:
      - {alertname: KeybridgeGatewayDown, eval_time: 3m}
      - alertname: KeybridgeGatewayDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {gateway: "gw:51820", severity: "critical"}
            exp_annotations:
              summary: "No replica of the gateway gw:51820 answers."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewaydown

  - name: no replica has ever answered
    interval: 1m
    input_series:
      - {series: 'up{job="keybridge-gateway", instance="a"}', values: 0x9}
    alert_rule_test:
      - {alertname: KeybridgeGatewayDown, eval_time: 0m}
      - alertname: KeybridgeGatewayDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: "keybridge-gateway", severity: "critical"}
            exp_annotations:
              summary: "No replica of the gateway keybridge-gateway answers."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewaydown

  - name: one replica is gone for three minutes
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_info{gateway="gw:51820", instance="a", config_hash="1"}', values: 1 1 stale}
      - {series: 'keybridge_gateway_info{gateway="gw:51820", instance="b", config_hash="1"}', values: 1x9}
    alert_rule_test:
      - {alertname: KeybridgeGatewayHasOneReplica, eval_time: 3m}
      - alertname: KeybridgeGatewayHasOneReplica
        eval_time: 5m
        exp_alerts:
          - exp_labels: {gateway: "gw:51820", severity: "warning"}
            exp_annotations:
              summary: "The gateway gw:51820 has only one replica left."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayhasonereplica

  - name: the source is on neither replica
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_serving{profile="billing", instance="a"}', values: 1 1 0x9}
      - {series: 'keybridge_gateway_serving{profile="billing", instance="b"}', values: 0x9}
    alert_rule_test:
      - {alertname: KeybridgeGatewayHasNoActiveReplica, eval_time: 2m}
      - alertname: KeybridgeGatewayHasNoActiveReplica
        eval_time: 4m
        exp_alerts:
          - exp_labels: {profile: "billing", severity: "critical"}
            exp_annotations:
              summary: "No replica has the source of the profile billing."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayhasnoactivereplica

  - name: a change reaches only one replica
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_info{gateway="gw:51820", instance="a", config_hash="1"}', values: 1 stale}
      - {series: 'keybridge_gateway_info{gateway="gw:51820", instance="a", config_hash="2"}', values: _ 1x9}
      - {series: 'keybridge_gateway_info{gateway="gw:51820", instance="b", config_hash="1"}', values: 1x9}
    alert_rule_test:
      - {alertname: KeybridgeGatewayReplicasDiffer, eval_time: 3m}
      - alertname: KeybridgeGatewayReplicasDiffer
        eval_time: 5m
        exp_alerts:
          - exp_labels: {gateway: "gw:51820", severity: "critical"}
            exp_annotations:
              summary: "The replicas of gw:51820 have different files, so a takeover can bring revoked access back."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayreplicasdiffer

  - name: a file with a mistake
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_reload_failed{instance="a"}', values: 0 1x9}
    alert_rule_test:
      - {alertname: KeybridgeGatewayReloadFailed, eval_time: 1m}
      - alertname: KeybridgeGatewayReloadFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: "a", severity: "critical"}
            exp_annotations:
              summary: "The gateway a cannot apply its file, and still allows what the file has taken away."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayreloadfailed

  - name: wider subnets
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_restart_needed{instance="a"}', values: 0 1x9}
    alert_rule_test:
      - {alertname: KeybridgeGatewayNeedsRestart, eval_time: 4m}
      - alertname: KeybridgeGatewayNeedsRestart
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: "a", severity: "warning"}
            exp_annotations:
              summary: "The file of the gateway a has a change that takes a restart."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayneedsrestart

  - name: the partner drops the address after five minutes
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_connections_total{profile="billing", destination="api.partner.example:443"}', values: 0+10x20}
      - {series: 'keybridge_gateway_unanswered_connections_total{profile="billing", destination="api.partner.example:443"}', values: 0x6 0+10x14}
    alert_rule_test:
      - {alertname: KeybridgePartnerDoesNotAnswer, eval_time: 7m}
      - alertname: KeybridgePartnerDoesNotAnswer
        eval_time: 11m
        exp_alerts:
          - exp_labels: {profile: "billing", destination: "api.partner.example:443", severity: "critical"}
            exp_annotations:
              summary: "Most connections of the profile billing to api.partner.example:443 get no answer."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgepartnerdoesnotanswer

  - name: a provider is silent
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_via_up{via="vpn"}', values: 1 0x9}
    alert_rule_test:
      - {alertname: KeybridgeProviderDown, eval_time: 1m}
      - alertname: KeybridgeProviderDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {via: "vpn", severity: "critical"}
            exp_annotations:
              summary: "The tunnel vpn is down, so the traffic of its profiles is dropped."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeproviderdown

  - name: a name is gone
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_name_stale{instance="a", name="api.partner.example"}', values: 1x20}
    alert_rule_test:
      - {alertname: KeybridgeNameDoesNotResolve, eval_time: 9m}
      - alertname: KeybridgeNameDoesNotResolve
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: "a", name: "api.partner.example", severity: "warning"}
            exp_annotations:
              summary: "The gateway a cannot look up api.partner.example."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgenamedoesnotresolve

  - name: connections come too fast
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_unlogged_connections_total{instance="a"}', values: 0 0 40x9}
    alert_rule_test:
      - {alertname: KeybridgeConnectionLogIncomplete, eval_time: 1m}
      - alertname: KeybridgeConnectionLogIncomplete
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: "a", severity: "info"}
            exp_annotations:
              summary: "The gateway a has missed connections that it should log."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeconnectionlogincomplete

  - name: few addresses are left
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_free_addresses{instance="a"}', values: 9x20}
      - {series: 'keybridge_gateway_leases{instance="a", profile="billing"}', values: 244x20}
    alert_rule_test:
      - {alertname: KeybridgeGatewayIsNearlyFull, eval_time: 9m}
      - alertname: KeybridgeGatewayIsNearlyFull
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: "a", severity: "warning"}
            exp_annotations:
              summary: "The gateway a has few addresses left."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewayisnearlyfull

  - name: a full disk
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_enrolments_total{instance="a", outcome="disk"}', values: 0 0 1x9}
    alert_rule_test:
      - {alertname: KeybridgeGatewayCannotEnrol, eval_time: 1m}
      - alertname: KeybridgeGatewayCannotEnrol
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: "a", outcome: "disk", severity: "critical"}
            exp_annotations:
              summary: "The gateway a refuses valid tickets (disk)."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgegatewaycannotenrol

  - name: a ticket ends two weeks and five minutes from the start
    interval: 1m
    input_series:
      - {series: 'keybridge_gateway_ticket_expiry_timestamp_seconds{profile="billing", ticket="b-2027"}', values: 1209900x9}
    alert_rule_test:
      - {alertname: KeybridgeTicketExpiresSoon, eval_time: 4m}
      - alertname: KeybridgeTicketExpiresSoon
        eval_time: 6m
        exp_alerts:
          - exp_labels: {profile: "billing", ticket: "b-2027", severity: "warning"}
            exp_annotations:
              summary: "The ticket b-2027 expires within two weeks."
              runbook_url: https://github.com/keybridge-cni/keybridge/blob/main/docs/alerts.md#keybridgeticketexpiressoon

  # Minutes 10 to 14: a rollout restarts each replica. 20, 30 and 40: takeovers, the last because a replica crashes. 45: the agent is
  # upgraded. 50: a new file reaches the second replica 90 s after the first. The partner misses one connection in a hundred.
  - name: an hour of rollouts and takeovers fires nothing
    interval: 15s
    input_series:
      - series: 'up{job="keybridge-gateway", instance="a"}'
        values: 1x39 0x5 1x113 0x3 1x76
      - series: 'keybridge_gateway_info{job="keybridge-gateway", instance="a", gateway="gw:51820", config_hash="1"}'
        values: 1x39 stale _x5 1x113 stale _x3 1x35 stale _x40
      - series: 'keybridge_gateway_info{job="keybridge-gateway", instance="a", gateway="gw:51820", config_hash="2"}'
        values: _x200 1x40
      - series: 'keybridge_gateway_serving{job="keybridge-gateway", instance="a", profile="billing"}'
        values: 1x39 stale _x5 0x2 1x30 0x40 1x38 stale _x3 0x76
      - series: 'up{job="keybridge-gateway", instance="b"}'
        values: 1x47 0x5 1x186
      - series: 'keybridge_gateway_info{job="keybridge-gateway", instance="b", gateway="gw:51820", config_hash="1"}'
        values: 1x47 stale _x5 1x151 stale _x34
      - series: 'keybridge_gateway_info{job="keybridge-gateway", instance="b", gateway="gw:51820", config_hash="2"}'
        values: _x206 1x34
      - series: 'keybridge_gateway_serving{job="keybridge-gateway", instance="b", profile="billing"}'
        values: 0x40 1x6 stale _x5 0x26 1x38 0x40 1x79
      - series: 'keybridge_gateway_restart_needed{job="keybridge-gateway", instance="b"}'
        values: 0x37 1x9 stale _x5 0x186
      - series: 'keybridge_gateway_via_up{job="keybridge-gateway", instance="b", via="vpn"}'
        values: _x41 0 1x5 stale _x32 0 1x37 stale _x40 0 1x78
      - series: 'keybridge_gateway_enrolments_total{job="keybridge-gateway", instance="a", outcome="standby"}'
        values: 0x80 20x159
      - series: 'keybridge_gateway_connections_total{profile="billing", destination="api.partner.example:443"}'
        values: 0+100x240
      - series: 'keybridge_gateway_unanswered_connections_total{profile="billing", destination="api.partner.example:443"}'
        values: 0+1x240
      - series: 'up{job="keybridge", instance="node"}'
        values: 1x179 0x3 1x56
      - series: 'keybridge_sync_problems{job="keybridge", instance="node"}'
        values: 0x179 stale _x3 0x56
      - series: 'keybridge_sync_last_timestamp_seconds{job="keybridge", instance="node"}'
        values: 0x39 600x39 1200x39 1800x39 2400x19 stale _x3 0x19 3000x35 3600
      - series: 'keybridge_tunnel_up{job="keybridge", instance="node", engine="kernel"}'
        values: 1x179 stale _x3 1x56
      - series: 'keybridge_tunnel_answering{job="keybridge", instance="node"}'
        values: 1x39 0 1x6 0 1x30 0 1x38 0 1x38 0 1x18 stale _x3 1x56
    promql_expr_test:
      - expr: count(count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples: []
      # The control: these have been pending, so the rules have seen the hour's events.
      - expr: group by (alertname) (count_over_time(ALERTS{alertname=~".*(OneReplica|Differ|NoActiveReplica|AgentDown)"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="KeybridgeAgentDown"}', value: 1}
          - {labels: '{alertname="KeybridgeGatewayHasNoActiveReplica"}', value: 1}
          - {labels: '{alertname="KeybridgeGatewayHasOneReplica"}', value: 1}
          - {labels: '{alertname="KeybridgeGatewayReplicasDiffer"}', value: 1}
