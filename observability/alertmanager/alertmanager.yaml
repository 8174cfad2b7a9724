# Alertmanager reads no variables: render.sh fills in Telegram's settings, or leaves Telegram out.
route:
  receiver: telegram
  group_by: [pipeline, alertname]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    - matchers: [severity="critical"]
      group_wait: 5s
      repeat_interval: 1h

# One cause, one message.
inhibit_rules:
  - source_matchers: [alertname=~"TieoutConnectorNotRunning|TieoutServiceUnreachable"]
    target_matchers: [alertname=~"TieoutSourceSilent|TieoutFarBehind|TieoutLagging|TieoutRetrying"]
    equal: [pipeline]
  - source_matchers: [alertname="TieoutHalted", stream="pipeline"]
    target_matchers: [alertname=~"TieoutFarBehind|TieoutLagging|TieoutVerdictOverdue"]
    equal: [pipeline]
  - source_matchers: [alertname="TieoutSourceSilent"]
    target_matchers: [alertname="TieoutFarBehind"]
    equal: [pipeline]
  - source_matchers: [alertname="TieoutDeadLetterOld"]
    target_matchers: [alertname="TieoutDeadLetters"]
    equal: [pipeline]
  - source_matchers: [alertname=~"Tieout.+", alertname!="TieoutNotGreen"]
    target_matchers: [alertname="TieoutNotGreen"]
    equal: [pipeline]

receivers:
  - name: telegram
    telegram_configs:  # render.sh cuts from here to the end
      - api_url: https://api.telegram.org
        bot_token: TELEGRAM_BOT_TOKEN
        chat_id: 1
        parse_mode: ""  # plain text, so that no table's name can break a message
        send_resolved: true
        message: |-
          {{ .Status | toUpper }}: {{ .GroupLabels.alertname }} {{ .GroupLabels.pipeline }}
          {{ range .Alerts }}{{ if ne .Status $.Status }}Resolved: {{ end }}{{ .Annotations.summary }}
          {{ end }}{{ .CommonAnnotations.runbook_url }}
