global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: feedline
    static_configs:
      - targets: ["worker:9070"]
