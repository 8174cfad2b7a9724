apiVersion: 1
providers:
  - name: tieout
    type: file
    options:
      path: /etc/grafana/dashboards
