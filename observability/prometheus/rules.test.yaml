# promtool test rules rules.test.yaml
rule_files: [rules.yaml]
evaluation_interval: 1m

tests:
  - name: one consumer of two may be down, but not both
    interval: 1m
    input_series:
      - {series: 'up{pipeline="erp", instance="a", job="tieout"}', values: 1 0x20}
      - {series: 'up{pipeline="erp", instance="b", job="tieout"}', values: 1x9 0x10}
      - {series: 'up{pipeline="crm", instance="c", job="tieout"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 11m, alertname: TieoutDown, exp_alerts: []}
      - eval_time: 12m
        alertname: TieoutDown
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "No consumer answers."
              runbook_url: docs/runbook.md#tieoutdown

  - name: a pipeline whose containers have left service discovery is down
    interval: 1m
    input_series:
      - {series: 'up{pipeline="erp", instance="a", job="tieout"}', values: 1x4 stale}
      - {series: 'up{pipeline="crm", instance="c", job="tieout"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 6m, alertname: TieoutDown, exp_alerts: []}
      - eval_time: 7m
        alertname: TieoutDown
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "No consumer answers."
              runbook_url: docs/runbook.md#tieoutdown

  - name: the last pipeline to vanish is reported once
    interval: 1m
    input_series:
      - {series: 'up{pipeline="erp", instance="a", job="tieout"}', values: 1x4 stale}
    alert_rule_test:
      - eval_time: 10m
        alertname: TieoutDown
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "No consumer answers."
              runbook_url: docs/runbook.md#tieoutdown

  - name: no consumer was ever found
    interval: 1m
    input_series: []
    alert_rule_test:
      - eval_time: 2m
        alertname: TieoutDown
        exp_alerts:
          - exp_labels: {job: tieout, severity: critical}
            exp_annotations:
              summary: "No consumer answers."
              runbook_url: docs/runbook.md#tieoutdown

  - name: gauges are stale only when every consumer's are
    interval: 1m
    input_series:
      - {series: 'tieout_status_age_seconds{pipeline="erp", instance="a"}', values: 0+60x20}
      - {series: 'tieout_status_age_seconds{pipeline="erp", instance="b"}', values: 0x9 60+60x10}
    alert_rule_test:
      - {eval_time: 12m, alertname: TieoutStatusStale, exp_alerts: []}
      - eval_time: 13m
        alertname: TieoutStatusStale
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "The gauges have not been refreshed for 4m 0s, so other alerts are blind."
              runbook_url: docs/runbook.md#tieoutstatusstale

  - name: a restart is no outage
    interval: 1m
    input_series:
      - {series: 'tieout_reachable{pipeline="erp", instance="a", service="kafka"}', values: 1 0 1 1 0x5}
      - {series: 'tieout_reachable{pipeline="erp", instance="b", service="kafka"}', values: 1x9}
    alert_rule_test:
      - {eval_time: 2m, alertname: TieoutServiceUnreachable, exp_alerts: []}
      - eval_time: 6m
        alertname: TieoutServiceUnreachable
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical, service: kafka}
            exp_annotations:
              summary: "A consumer cannot reach kafka."
              runbook_url: docs/runbook.md#tieoutserviceunreachable

  - name: one burst of retries passes, and a lasting one does not
    interval: 1m
    input_series:
      - {series: 'tieout_outages_total{pipeline="erp", instance="a"}', values: 0 50x19 60+10x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: TieoutRetrying, exp_alerts: []}
      - eval_time: 31m
        alertname: TieoutRetrying
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning}
            exp_annotations:
              summary: "Batches keep being cut short and tried again."
              runbook_url: docs/runbook.md#tieoutretrying

  - name: a job that keeps failing is named
    interval: 1m
    input_series:
      - {series: 'tieout_evidence_fresh{pipeline="erp", instance="a", part="job", subject="audit"}', values: 1 0x10}
      - {series: 'tieout_evidence_fresh{pipeline="erp", instance="a", part="verdict", subject="t"}', values: 0x11}
    alert_rule_test:
      - {eval_time: 5m, alertname: TieoutEvidenceMissing, exp_alerts: []}
      - eval_time: 6m
        alertname: TieoutEvidenceMissing
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning, part: job, subject: audit}
            exp_annotations:
              summary: "There is no fresh evidence of the job audit."
              runbook_url: docs/runbook.md#tieoutevidencemissing

  - name: any problem that lasts is reported
    interval: 1m
    input_series:
      - {series: 'tieout_problems{pipeline="erp", instance="a"}', values: 0 2x70}
    alert_rule_test:
      - {eval_time: 60m, alertname: TieoutNotGreen, exp_alerts: []}
      - eval_time: 61m
        alertname: TieoutNotGreen
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning}
            exp_annotations:
              summary: "Problems that tieout status lists: 2."
              runbook_url: docs/runbook.md#tieoutnotgreen

  - name: a halt is reported at once, and once for all consumers
    interval: 1m
    input_series:
      - {series: 'tieout_halted{pipeline="erp", instance="a", stream="pipeline"}', values: 0x3}
      - {series: 'tieout_halted{pipeline="erp", instance="a", stream="table documents"}', values: _ 1 stale}
      - {series: 'tieout_halted{pipeline="erp", instance="b", stream="table documents"}', values: _ 1 stale}
    alert_rule_test:
      - {eval_time: 0m, alertname: TieoutHalted, exp_alerts: []}
      - eval_time: 1m
        alertname: TieoutHalted
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical, stream: table documents}
            exp_annotations:
              summary: "The table documents is halted."
              runbook_url: docs/runbook.md#tieouthalted
      - {eval_time: 2m, alertname: TieoutHalted, exp_alerts: []}

  - name: missing messages
    interval: 1m
    input_series:
      - {series: 'tieout_missing_messages{pipeline="erp", instance="a"}', values: 0 0 3 3}
    alert_rule_test:
      - {eval_time: 1m, alertname: TieoutMissingMessages, exp_alerts: []}
      - eval_time: 3m
        alertname: TieoutMissingMessages
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "Messages that the source sent and that never arrived: 3."
              runbook_url: docs/runbook.md#tieoutmissingmessages

  - name: a task that stays down
    interval: 1m
    input_series:
      - {series: 'tieout_connector_task{pipeline="erp", instance="a", state="RUNNING"}', values: 1 0 1 0x3}
      - {series: 'tieout_connector_task{pipeline="erp", instance="a", state="PAUSED"}', values: 0x6}
    alert_rule_test:
      - {eval_time: 2m, alertname: TieoutConnectorNotRunning, exp_alerts: []}
      - eval_time: 5m
        alertname: TieoutConnectorNotRunning
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "The connector's task is not running."
              runbook_url: docs/runbook.md#tieoutconnectornotrunning

  - name: an old heartbeat with nothing waiting is a silent source
    interval: 1m
    input_series:
      - {series: 'tieout_heartbeat_age_seconds{pipeline="erp", instance="a"}', values: 0+60x20}
      - {series: 'tieout_lag_messages{pipeline="erp", instance="a"}', values: 0x20}
      - {series: 'tieout_lag_seconds{pipeline="erp", instance="a"}', values: 0x20}
      - {series: 'tieout_halted{pipeline="erp", instance="a", stream="pipeline"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: TieoutSourceSilent, exp_alerts: []}
      - eval_time: 4m
        alertname: TieoutSourceSilent
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "No heartbeat has come from the source for 4m 0s."
              runbook_url: docs/runbook.md#tieoutsourcesilent
      - {eval_time: 10m, alertname: TieoutLagging, exp_alerts: []}

  - name: an old heartbeat with a backlog is lag
    interval: 1m
    input_series:
      - {series: 'tieout_heartbeat_age_seconds{pipeline="erp", instance="a"}', values: 0+60x20}
      - {series: 'tieout_lag_messages{pipeline="erp", instance="a"}', values: 900x20}
      - {series: 'tieout_lag_seconds{pipeline="erp", instance="a"}', values: 0+60x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: TieoutSourceSilent, exp_alerts: []}
      - {eval_time: 6m, alertname: TieoutLagging, exp_alerts: []}
      - eval_time: 7m
        alertname: TieoutLagging
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning}
            exp_annotations:
              summary: "The target is 7m 0s behind."
              runbook_url: docs/runbook.md#tieoutlagging
      - {eval_time: 16m, alertname: TieoutFarBehind, exp_alerts: []}
      - eval_time: 17m
        alertname: TieoutFarBehind
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "The target is not known to have anything from the last 17m 0s."
              runbook_url: docs/runbook.md#tieoutfarbehind

  - name: a halted pipeline is not blamed on the source
    interval: 1m
    input_series:
      - {series: 'tieout_heartbeat_age_seconds{pipeline="erp", instance="a"}', values: 0+60x20}
      - {series: 'tieout_lag_messages{pipeline="erp", instance="a"}', values: 0x20}
      - {series: 'tieout_halted{pipeline="erp", instance="a", stream="pipeline"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: TieoutSourceSilent, exp_alerts: []}

  - name: WAL grows by a GiB a minute
    interval: 1m
    input_series:
      - {series: 'tieout_slot_wal_bytes{pipeline="erp", instance="a"}', values: 0+1073741824x12}
    alert_rule_test:
      - {eval_time: 10m, alertname: TieoutSlotHoldsWal, exp_alerts: []}
      - eval_time: 11m
        alertname: TieoutSlotHoldsWal
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "The slot holds 11GiB of WAL in the source."
              runbook_url: docs/runbook.md#tieoutslotholdswal

  - name: a slot that will reach its limit, one that grows too slowly for that, and one with no limit
    interval: 1m
    input_series:
      - {series: 'tieout_slot_wal_bytes{pipeline="erp", instance="a"}', values: 0+67108864x40}
      - {series: 'tieout_slot_wal_limit_bytes{pipeline="erp", instance="a"}', values: 21474836480x40}
      - {series: 'tieout_slot_wal_bytes{pipeline="erp", instance="a", direction="back"}', values: 0+1048576x40}
      - {series: 'tieout_slot_wal_limit_bytes{pipeline="erp", instance="a", direction="back"}', values: 21474836480x40}
      - series: 'tieout_slot_wal_limit_bytes{pipeline="crm", instance="c"}'
        values: Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf Inf
    alert_rule_test:
      - {eval_time: 15m, alertname: TieoutSlotGrowing, exp_alerts: []}
      - eval_time: 20m
        alertname: TieoutSlotGrowing
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning}
            exp_annotations:
              summary: "The slot gains 3.75GiB of WAL an hour, and will reach its limit within 6 hours."
              runbook_url: docs/runbook.md#tieoutslotgrowing
      - {eval_time: 9m, alertname: TieoutSlotUnbounded, exp_alerts: []}
      - eval_time: 10m
        alertname: TieoutSlotUnbounded
        exp_alerts:
          - exp_labels: {pipeline: crm, severity: warning}
            exp_annotations:
              summary: "Nothing bounds the WAL that the slot may hold."
              runbook_url: docs/runbook.md#tieoutslotunbounded

  - name: a large changelog grows, and a large outbox is pruned as fast as it is written
    interval: 1m
    input_series:
      - {series: 'tieout_log_bytes{pipeline="erp", instance="a", log="changelog"}', values: 10737418240+16777216x70}
      - {series: 'tieout_log_bytes{pipeline="erp", instance="a", log="outbox"}', values: 21474836480x70}
    alert_rule_test:
      - {eval_time: 59m, alertname: TieoutLogGrowing, exp_alerts: []}
      - eval_time: 64m
        alertname: TieoutLogGrowing
        exp_alerts:
          - exp_labels: {pipeline: erp, log: changelog, severity: warning}
            exp_annotations:
              summary: "The changelog takes 11GiB in the source, and gains over 100MiB an hour."
              runbook_url: docs/runbook.md#tieoutloggrowing

  - name: a neighbour is abandoned
    interval: 1m
    input_series:
      - {series: 'tieout_abandoned{pipeline="erp", instance="a", name="erp"}', values: 0x12}
      - {series: 'tieout_abandoned{pipeline="erp", instance="a", name="trial"}', values: 1x12}
    alert_rule_test:
      - {eval_time: 9m, alertname: TieoutAbandoned, exp_alerts: []}
      - eval_time: 10m
        alertname: TieoutAbandoned
        exp_alerts:
          - exp_labels: {pipeline: erp, name: trial, severity: critical}
            exp_annotations:
              summary: "The pipeline trial looks abandoned, and is filling the source's disk."
              runbook_url: docs/runbook.md#tieoutabandoned

  - name: a clock that is behind counts too
    interval: 1m
    input_series:
      - {series: 'tieout_clock_skew_seconds{pipeline="erp", instance="a", database="source"}', values: -5x11}
      - {series: 'tieout_clock_skew_seconds{pipeline="erp", instance="a", database="target"}', values: 1x11}
    alert_rule_test:
      - {eval_time: 9m, alertname: TieoutClockSkew, exp_alerts: []}
      - eval_time: 10m
        alertname: TieoutClockSkew
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning, database: source}
            exp_annotations:
              summary: "The clocks of the source and a consumer are 5s apart."
              runbook_url: docs/runbook.md#tieoutclockskew

  - name: a partition is hot if it is busy and its neighbours are not
    interval: 1m
    input_series:
      - {series: 'tieout_partition_records_total{pipeline="erp", instance="a", topic="hot", partition="0"}', values: 0+60000x20}
      - {series: 'tieout_partition_records_total{pipeline="erp", instance="a", topic="hot", partition="1"}', values: 0+600x20}
      - {series: 'tieout_partition_records_total{pipeline="erp", instance="a", topic="even", partition="0"}', values: 0+60000x20}
      - {series: 'tieout_partition_records_total{pipeline="erp", instance="a", topic="even", partition="1"}', values: 0+50000x20}
      - {series: 'tieout_partition_records_total{pipeline="erp", instance="a", topic="quiet", partition="0"}', values: 0+600x20}
      - {series: 'tieout_partition_records_total{pipeline="erp", instance="a", topic="quiet", partition="1"}', values: 0+6x20}
      - {series: 'tieout_partition_records_total{pipeline="erp", instance="a", topic="single", partition="0"}', values: 0+60000x20}
      - {series: 'tieout_partition_records_total{pipeline="erp", instance="a", topic="erp.changes", partition="0"}', values: 0+60000x20}
      - {series: 'tieout_partition_records_total{pipeline="erp", instance="a", topic="erp.changes", partition="1"}', values: 0+6x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: TieoutHotPartition, exp_alerts: []}
      - eval_time: 20m
        alertname: TieoutHotPartition
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning, topic: hot, partition: "0"}
            exp_annotations:
              summary: "Partition 0 takes most of hot."
              runbook_url: docs/runbook.md#tieouthotpartition

  - name: dead letters are not counted once for each consumer
    interval: 1m
    input_series:
      - {series: 'tieout_dead_letters{pipeline="erp", instance="a"}', values: 0 2 2 0}
      - {series: 'tieout_dead_letters{pipeline="erp", instance="b"}', values: 0 2 2 0}
      - {series: 'tieout_dead_letter_age_seconds{pipeline="erp", instance="a"}', values: 0 86400 90000 0}
    alert_rule_test:
      - {eval_time: 0m, alertname: TieoutDeadLetters, exp_alerts: []}
      - eval_time: 2m
        alertname: TieoutDeadLetters
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning}
            exp_annotations:
              summary: "Dead letters: 2."
              runbook_url: docs/runbook.md#tieoutdeadletters
      - {eval_time: 3m, alertname: TieoutDeadLetters, exp_alerts: []}
      - {eval_time: 1m, alertname: TieoutDeadLetterOld, exp_alerts: []}
      - eval_time: 2m
        alertname: TieoutDeadLetterOld
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "A dead letter has waited for 1d 1h 0m 0s."
              runbook_url: docs/runbook.md#tieoutdeadletterold

  - name: verdicts
    interval: 1m
    input_series:
      - {series: 'tieout_verdict{pipeline="erp", instance="a", table="documents", verdict="repaired"}', values: 1 0x40}
      - {series: 'tieout_verdict{pipeline="erp", instance="a", table="documents", verdict="diverged"}', values: 0 1 0x39}
      - {series: 'tieout_verdict{pipeline="erp", instance="a", table="documents", verdict="unverified"}', values: 0 0 1x39}
    alert_rule_test:
      - {eval_time: 0m, alertname: TieoutDiverged, exp_alerts: []}
      - eval_time: 1m
        alertname: TieoutDiverged
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical, table: documents}
            exp_annotations:
              summary: "documents differs from the source."
              runbook_url: docs/runbook.md#tieoutdiverged
      - {eval_time: 31m, alertname: TieoutUnverified, exp_alerts: []}
      - eval_time: 32m
        alertname: TieoutUnverified
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning, table: documents}
            exp_annotations:
              summary: "documents is not known to agree with the source."
              runbook_url: docs/runbook.md#tieoutunverified

  - name: a reconciliation has two hours to finish
    interval: 1m
    input_series:
      - {series: 'tieout_verdict_overdue_seconds{pipeline="erp", instance="a", table="documents"}', values: 0+60x130}
    alert_rule_test:
      - {eval_time: 120m, alertname: TieoutVerdictOverdue, exp_alerts: []}
      - eval_time: 121m
        alertname: TieoutVerdictOverdue
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning, table: documents}
            exp_annotations:
              summary: "The reconciliation of documents is 2h 1m 0s overdue."
              runbook_url: docs/runbook.md#tieoutverdictoverdue

  - name: differing buckets are judged against each table's own trend
    interval: 1m
    input_series:
      - {series: 'tieout_differing_buckets{pipeline="erp", instance="a", table="documents"}', values: 4x179 40x9}
      - {series: 'tieout_differing_buckets{pipeline="erp", instance="a", table="always_high"}', values: 50x179 90x9}
      - {series: 'tieout_differing_buckets{pipeline="erp", instance="a", table="few"}', values: 0x179 9x9}
      - {series: 'tieout_differing_buckets{pipeline="erp", instance="a", table="new"}', values: _x180 500x9}
    alert_rule_test:
      - {eval_time: 179m, alertname: TieoutDifferingBucketsJump, exp_alerts: []}
      - eval_time: 185m
        alertname: TieoutDifferingBucketsJump
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning, table: documents}
            exp_annotations:
              summary: "40 buckets of documents differed, over three times the week's average."
              runbook_url: docs/runbook.md#tieoutdifferingbucketsjump

  - name: repaired rows are judged against each table's own trend
    interval: 1m
    input_series:
      - {series: 'tieout_repaired_rows{pipeline="erp", instance="a", table="documents"}', values: 4x179 40x9}
      - {series: 'tieout_repaired_rows{pipeline="erp", instance="a", table="always_high"}', values: 50x179 90x9}
      - {series: 'tieout_repaired_rows{pipeline="erp", instance="a", table="few"}', values: 0x179 9x9}
      - {series: 'tieout_repaired_rows{pipeline="erp", instance="a", table="new"}', values: _x180 500x9}
    alert_rule_test:
      - {eval_time: 179m, alertname: TieoutRepairedRowsJump, exp_alerts: []}
      - eval_time: 185m
        alertname: TieoutRepairedRowsJump
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning, table: documents}
            exp_annotations:
              summary: "40 rows of documents were repaired, over three times the week's average."
              runbook_url: docs/runbook.md#tieoutrepairedrowsjump

  - name: TieoutConflicts fires once its condition has come, and not before
    interval: 1m
    input_series:
      - {series: 'tieout_conflicts{pipeline="erp", instance="a"}', values: 0x14 3x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: TieoutConflicts, exp_alerts: []}
      - eval_time: 30m
        alertname: TieoutConflicts
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning}
            exp_annotations:
              summary: "Open conflicts: 3."
              runbook_url: docs/runbook.md#tieoutconflicts

  - name: TieoutContendedKeys fires once its condition has come, and not before
    interval: 1m
    input_series:
      - {series: 'tieout_contended_keys{pipeline="erp", instance="a"}', values: 0x14 12x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: TieoutContendedKeys, exp_alerts: []}
      - eval_time: 30m
        alertname: TieoutContendedKeys
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning}
            exp_annotations:
              summary: "Both sides changed 12 keys at about the same time."
              runbook_url: docs/runbook.md#tieoutcontendedkeys

  - name: TieoutSidesSkew fires once its condition has come, and not before
    interval: 1m
    input_series:
      - {series: 'tieout_clock_skew_seconds{pipeline="erp", instance="a", database="source"}', values: 0x14 3x25}
      - {series: 'tieout_clock_skew_seconds{pipeline="erp", instance="a", database="target"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 14m, alertname: TieoutSidesSkew, exp_alerts: []}
      - eval_time: 30m
        alertname: TieoutSidesSkew
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning}
            exp_annotations:
              summary: "The clocks of the source and the target are 3s apart."
              runbook_url: docs/runbook.md#tieoutsidesskew

  - name: TieoutSinkBehind fires once its condition has come, and not before
    interval: 1m
    input_series:
      - {series: 'tieout_sink_age_seconds{pipeline="erp", instance="a", sink="crm"}', values: 0x14 600x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: TieoutSinkBehind, exp_alerts: []}
      - eval_time: 30m
        alertname: TieoutSinkBehind
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: warning, sink: crm}
            exp_annotations:
              summary: "A call to crm has waited for 10m 0s."
              runbook_url: docs/runbook.md#tieoutsinkbehind

  - name: TieoutPollOverdue fires once its condition has come, and not before
    interval: 1m
    input_series:
      - {series: 'tieout_poll_overdue_seconds{pipeline="erp", instance="a", table="prices"}', values: 0x14 60x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: TieoutPollOverdue, exp_alerts: []}
      - eval_time: 30m
        alertname: TieoutPollOverdue
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical, table: prices}
            exp_annotations:
              summary: "prices has been silent for too long."
              runbook_url: docs/runbook.md#tieoutpolloverdue

  - name: TieoutProcessesStuck fires once its condition has come, and not before
    interval: 1m
    input_series:
      - {series: 'tieout_processes{pipeline="erp", instance="a", state="stuck"}', values: 0x14 2x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: TieoutProcessesStuck, exp_alerts: []}
      - eval_time: 30m
        alertname: TieoutProcessesStuck
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "Stuck processes: 2."
              runbook_url: docs/runbook.md#tieoutprocessesstuck

  - name: TieoutUnansweredCommands fires once its condition has come, and not before
    interval: 1m
    input_series:
      - {series: 'tieout_unanswered_commands{pipeline="erp", instance="a"}', values: 0x14 4x25}
    alert_rule_test:
      - {eval_time: 14m, alertname: TieoutUnansweredCommands, exp_alerts: []}
      - eval_time: 30m
        alertname: TieoutUnansweredCommands
        exp_alerts:
          - exp_labels: {pipeline: erp, severity: critical}
            exp_annotations:
              summary: "Commands with no reply in time: 4."
              runbook_url: docs/runbook.md#tieoutunansweredcommands
