# A Prometheus for two nodes and a gateway's two replicas. Start each agent with --listen :9762, and give the
# gateway "metrics": ":9764". Name each replica by its own address, and not by one that moves.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: keybridge
    static_configs:
      - targets: ["node-1.example.net:9762", "node-2.example.net:9762"]
  - job_name: keybridge-gateway
    static_configs:
      - targets: ["gateway-1.example.net:9764", "gateway-2.example.net:9764"]
