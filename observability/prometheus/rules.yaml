# Every consumer reports the whole pipeline's gauges, so rules take their max. Counters are each process's own.
groups:
  - name: tieout-process
    rules:
      - alert: TieoutDown
        expr: |
          max by (pipeline) (up{job="tieout"}) == 0
          or (max by (pipeline) (max_over_time(up{job="tieout"}[1d])) unless max by (pipeline) (up{job="tieout"}))
          or (absent(up{job="tieout"}) unless on () max_over_time(up{job="tieout"}[1d]))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No consumer answers."
          runbook_url: docs/runbook.md#tieoutdown

      - alert: TieoutStatusStale
        expr: min by (pipeline) (tieout_status_age_seconds) > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The gauges have not been refreshed for {{ $value | humanizeDuration }}, so other alerts are blind."
          runbook_url: docs/runbook.md#tieoutstatusstale

      - alert: TieoutServiceUnreachable
        expr: min by (pipeline, service) (tieout_reachable) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A consumer cannot reach {{ $labels.service }}."
          runbook_url: docs/runbook.md#tieoutserviceunreachable

      - alert: TieoutRetrying
        expr: sum by (pipeline) (rate(tieout_outages_total[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Batches keep being cut short and tried again."
          runbook_url: docs/runbook.md#tieoutretrying

      - alert: TieoutEvidenceMissing
        # Services, the heartbeat, verdicts and polls have alerts of their own.
        expr: max by (pipeline, direction, part, subject) (tieout_evidence_fresh{part=~"job|source table|replica"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "There is no fresh evidence of the {{ $labels.part }} {{ $labels.subject }}."
          runbook_url: docs/runbook.md#tieoutevidencemissing

      - alert: TieoutNotGreen
        expr: max by (pipeline) (tieout_problems) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Problems that tieout status lists: {{ $value }}."
          runbook_url: docs/runbook.md#tieoutnotgreen

  - name: tieout-stream
    rules:
      - alert: TieoutHalted
        expr: max by (pipeline, stream) (tieout_halted) == 1
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.stream }} is halted."
          runbook_url: docs/runbook.md#tieouthalted

      - alert: TieoutMissingMessages
        expr: max by (pipeline) (tieout_missing_messages) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Messages that the source sent and that never arrived: {{ $value }}."
          runbook_url: docs/runbook.md#tieoutmissingmessages

      - alert: TieoutConnectorNotRunning
        expr: max by (pipeline) (tieout_connector_task{state="RUNNING"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The connector's task is not running."
          runbook_url: docs/runbook.md#tieoutconnectornotrunning

      - alert: TieoutSourceSilent
        expr: |
          max by (pipeline) (tieout_heartbeat_age_seconds) > 60
          unless max by (pipeline) (tieout_lag_messages) > 0
          unless max by (pipeline) (tieout_halted{stream="pipeline"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No heartbeat has come from the source for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#tieoutsourcesilent

      - alert: TieoutLagging
        expr: max by (pipeline) (tieout_lag_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The target is {{ $value | humanizeDuration }} behind."
          runbook_url: docs/runbook.md#tieoutlagging

      - alert: TieoutFarBehind
        expr: max by (pipeline) (tieout_heartbeat_age_seconds) > 900
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The target is not known to have anything from the last {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#tieoutfarbehind

      - alert: TieoutSlotHoldsWal
        expr: max by (pipeline) (tieout_slot_wal_bytes) > 5 * 1024^3
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The slot holds {{ $value | humanize1024 }}B of WAL in the source."
          runbook_url: docs/runbook.md#tieoutslotholdswal

      - record: pipeline_direction:tieout_slot_wal_bytes:max
        expr: max by (pipeline, direction) (tieout_slot_wal_bytes)

      - alert: TieoutSlotGrowing
        expr: |
          deriv(pipeline_direction:tieout_slot_wal_bytes:max[30m]) * 3600 > 0
          and predict_linear(pipeline_direction:tieout_slot_wal_bytes:max[30m], 6 * 3600)
            > max by (pipeline, direction) (tieout_slot_wal_limit_bytes)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The slot gains {{ $value | humanize1024 }}B of WAL an hour, and will reach its limit within 6 hours."
          runbook_url: docs/runbook.md#tieoutslotgrowing

      - alert: TieoutSlotUnbounded
        expr: max by (pipeline, direction) (tieout_slot_wal_limit_bytes) == +Inf
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Nothing bounds the WAL that the slot may hold."
          runbook_url: docs/runbook.md#tieoutslotunbounded

      - record: pipeline_direction_log:tieout_log_bytes:max
        expr: max by (pipeline, direction, log) (tieout_log_bytes)

      - alert: TieoutLogGrowing
        expr: |
          pipeline_direction_log:tieout_log_bytes:max > 10 * 1024^3
          and deriv(pipeline_direction_log:tieout_log_bytes:max[1h]) * 3600 > 100 * 1024^2
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.log }} takes {{ $value | humanize1024 }}B in the source, and gains over 100MiB an hour."
          runbook_url: docs/runbook.md#tieoutloggrowing

      - alert: TieoutAbandoned
        expr: max by (pipeline, direction, name) (tieout_abandoned) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The pipeline {{ $labels.name }} looks abandoned, and is filling the source's disk."
          runbook_url: docs/runbook.md#tieoutabandoned

      - alert: TieoutClockSkew
        expr: max by (pipeline, database) (abs(tieout_clock_skew_seconds)) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The clocks of the {{ $labels.database }} and a consumer are {{ $value | humanizeDuration }} apart."
          runbook_url: docs/runbook.md#tieoutclockskew

      - record: pipeline_topic_partition:tieout_partition_records:rate5m
        expr: sum by (pipeline, topic, partition) (rate(tieout_partition_records_total[5m]))

      - alert: TieoutHotPartition
        expr: |
          pipeline_topic_partition:tieout_partition_records:rate5m{topic!~".*[.]changes"} > 100
          and pipeline_topic_partition:tieout_partition_records:rate5m
            > on (pipeline, topic) group_left ()
            0.75 * sum by (pipeline, topic) (pipeline_topic_partition:tieout_partition_records:rate5m)
          and on (pipeline, topic)
            count by (pipeline, topic) (pipeline_topic_partition:tieout_partition_records:rate5m) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Partition {{ $labels.partition }} takes most of {{ $labels.topic }}."
          runbook_url: docs/runbook.md#tieouthotpartition

  - name: tieout-dead-letters
    rules:
      - alert: TieoutDeadLetters
        expr: max by (pipeline) (tieout_dead_letters) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Dead letters: {{ $value }}."
          runbook_url: docs/runbook.md#tieoutdeadletters

      - alert: TieoutDeadLetterOld
        expr: max by (pipeline) (tieout_dead_letter_age_seconds) > 86400
        labels: {severity: critical}
        annotations:
          summary: "A dead letter has waited for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#tieoutdeadletterold

  - name: tieout-reconciliation
    rules:
      - record: pipeline_table:tieout_differing_buckets:max
        expr: max by (pipeline, table) (tieout_differing_buckets)

      - record: pipeline_table:tieout_repaired_rows:max
        expr: max by (pipeline, table) (tieout_repaired_rows)

      - alert: TieoutDiverged
        expr: max by (pipeline, table) (tieout_verdict{verdict="diverged"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.table }} differs from the source."
          runbook_url: docs/runbook.md#tieoutdiverged

      - alert: TieoutUnverified
        expr: max by (pipeline, table) (tieout_verdict{verdict="unverified"}) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} is not known to agree with the source."
          runbook_url: docs/runbook.md#tieoutunverified

      - alert: TieoutVerdictOverdue
        expr: max by (pipeline, table) (tieout_verdict_overdue_seconds) > 7200
        labels: {severity: warning}
        annotations:
          summary: "The reconciliation of {{ $labels.table }} is {{ $value | humanizeDuration }} overdue."
          runbook_url: docs/runbook.md#tieoutverdictoverdue

      - alert: TieoutDifferingBucketsJump
        expr: |
          pipeline_table:tieout_differing_buckets:max >= 10
          and pipeline_table:tieout_differing_buckets:max > 3 * avg_over_time(pipeline_table:tieout_differing_buckets:max[7d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} buckets of {{ $labels.table }} differed, over three times the week's average."
          runbook_url: docs/runbook.md#tieoutdifferingbucketsjump

      - alert: TieoutRepairedRowsJump
        expr: |
          pipeline_table:tieout_repaired_rows:max >= 10
          and pipeline_table:tieout_repaired_rows:max > 3 * avg_over_time(pipeline_table:tieout_repaired_rows:max[7d] offset 1h)
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} rows of {{ $labels.table }} were repaired, over three times the week's average."
          runbook_url: docs/runbook.md#tieoutrepairedrowsjump

  - name: tieout-sync
    rules:
      - alert: TieoutConflicts
        expr: sum by (pipeline) (max by (pipeline, direction) (tieout_conflicts)) > 0
        labels: {severity: warning}
        annotations:
          summary: "Open conflicts: {{ $value }}."
          runbook_url: docs/runbook.md#tieoutconflicts

      - alert: TieoutContendedKeys
        expr: max by (pipeline) (tieout_contended_keys) >= 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Both sides changed {{ $value }} keys at about the same time."
          runbook_url: docs/runbook.md#tieoutcontendedkeys

      - alert: TieoutSidesSkew
        expr: |
          abs(max by (pipeline) (tieout_clock_skew_seconds{database="source"})
              - max by (pipeline) (tieout_clock_skew_seconds{database="target"})) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The clocks of the source and the target are {{ $value | humanizeDuration }} apart."
          runbook_url: docs/runbook.md#tieoutsidesskew

      - alert: TieoutSinkBehind
        expr: max by (pipeline, sink) (tieout_sink_age_seconds) > 300
        labels: {severity: warning}
        annotations:
          summary: "A call to {{ $labels.sink }} has waited for {{ $value | humanizeDuration }}."
          runbook_url: docs/runbook.md#tieoutsinkbehind

      - alert: TieoutPollOverdue
        expr: max by (pipeline, table) (tieout_poll_overdue_seconds) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.table }} has been silent for too long."
          runbook_url: docs/runbook.md#tieoutpolloverdue

      - alert: TieoutProcessesStuck
        expr: max by (pipeline) (tieout_processes{state="stuck"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Stuck processes: {{ $value }}."
          runbook_url: docs/runbook.md#tieoutprocessesstuck

      - alert: TieoutUnansweredCommands
        expr: max by (pipeline) (tieout_unanswered_commands) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Commands with no reply in time: {{ $value }}."
          runbook_url: docs/runbook.md#tieoutunansweredcommands
