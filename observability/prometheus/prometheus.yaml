global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yaml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

# The rules and the dashboard need two labels on each consumer: job="tieout", and `pipeline`.
scrape_configs:
  - job_name: tieout
    dns_sd_configs:  # one address for each container, however many --scale makes
      - names: [consumer]
        type: A
        port: 9464
        refresh_interval: 15s
    relabel_configs:
      - target_label: pipeline
        replacement: erp
