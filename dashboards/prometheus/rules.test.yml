# promtool test rules dashboards/prometheus/rules.test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: a stall is one alert though its kind changes, and a notice is none
    interval: 1m
    input_series:
      - {series: 'stallwatch_job_info{training_job="a", user="ann", partition="gpu"}', values: 1x10}
      - {series: 'stallwatch_job_info{training_job="b", user="bo", partition="gpu"}', values: 1x10}
      - series: stallwatch_job_incident{training_job="a", kind="blocked", severity="page"}
        values: _ _ 1 1 stale
      - series: stallwatch_job_incident{training_job="a", kind="rank_failed", severity="page"}
        values: _ _ _ _ 1 1 stale
      - series: stallwatch_job_incident{training_job="b", kind="slow_phase", severity="notice"}
        values: 1x10
    alert_rule_test:
      - {eval_time: 1m, alertname: StallwatchJobIncident}
      - eval_time: 2m
        alertname: StallwatchJobIncident
        exp_alerts:
          - exp_labels: &ann {training_job: a, user: ann, partition: gpu, severity: page}
            exp_annotations:
              summary: "a needs a look: blocked"
              description: &why For the rank, the line and the fix, run stallwatch why a.
      - eval_time: 4m
        alertname: StallwatchJobIncident
        exp_alerts:
          - exp_labels: *ann
            exp_annotations: {summary: "a needs a look: rank_failed", description: *why}
      - {eval_time: 6m, alertname: StallwatchJobIncident}

  - name: a job that two replicas have counts once, and is silent only if it is so to both
    interval: 1m
    input_series:
      - {series: 'stallwatch_job_info{instance="1", training_job="a", user="ann", partition="gpu"}', values: 1x15}
      - {series: 'stallwatch_job_info{instance="2", training_job="a", user="ann", partition="gpu"}', values: 1x15}
      - {series: 'stallwatch_job_info{instance="1", training_job="b", user="bo", partition="gpu"}', values: 1x15}
      - {series: 'stallwatch_job_world_size{instance="1", training_job="a"}', values: 64x15}
      - {series: 'stallwatch_job_world_size{instance="2", training_job="a"}', values: 64x15}
      - {series: 'stallwatch_job_world_size{instance="1", training_job="b"}', values: 8x15}
      - {series: 'stallwatch_job_state{instance="1", training_job="a", state="stalled"}', values: 1x15}
      - {series: 'stallwatch_job_state{instance="1", training_job="a", state="unknown"}', values: 0x15}
      - {series: 'stallwatch_job_state{instance="2", training_job="a", state="unknown"}', values: 1x15}
      - {series: 'stallwatch_job_state{instance="1", training_job="b", state="stalled"}', values: 0x15}
      - {series: 'stallwatch_job_state{instance="1", training_job="b", state="unknown"}', values: 1x15}
      - {series: 'stallwatch_rank_blamed{training_job="a", rank="0", host="n1"}', values: 1x15}
      - {series: 'stallwatch_rank_blamed{training_job="a", rank="1", host="n1"}', values: 1x15}
      - {series: 'stallwatch_rank_blamed{training_job="a", rank="2", host="n2"}', values: 0x15}
    promql_expr_test:
      - expr: user:stallwatch_idle_ranks:sum
        eval_time: 1m
        exp_samples:
          - {labels: 'user:stallwatch_idle_ranks:sum{user="ann"}', value: 64}
          - {labels: 'user:stallwatch_idle_ranks:sum{user="bo"}', value: 0}
      - expr: partition:stallwatch_idle_ranks:sum
        eval_time: 1m
        exp_samples: [{labels: 'partition:stallwatch_idle_ranks:sum{partition="gpu"}', value: 64}]
      - expr: host:stallwatch_blaming_jobs:count
        eval_time: 1m
        exp_samples: [{labels: 'host:stallwatch_blaming_jobs:count{host="n1"}', value: 1}]
    alert_rule_test:
      - {eval_time: 9m, alertname: StallwatchJobSilent}
      - eval_time: 11m
        alertname: StallwatchJobSilent
        exp_alerts:
          - exp_labels: {training_job: b, user: bo, partition: gpu, severity: notice}
            exp_annotations: {summary: "b no longer reports, so a stall would go unseen"}

  - name: a restart of the monitor is no alert, an outage is one, and so is a vanished target
    interval: 1m
    input_series:
      - {series: 'up{job="stallwatch", instance="m"}', values: 1 0 1 1 0x10 stale}
      - {series: 'stallwatch_database_up{instance="m"}', values: 1 stale 1 1 stale}
    alert_rule_test:
      - {eval_time: 1m, alertname: StallwatchDown}
      - eval_time: 7m
        alertname: StallwatchDown
        exp_alerts:
          - exp_labels: {job: stallwatch, instance: m, severity: page}
            exp_annotations: {summary: "stallwatch at m is down, or refuses Prometheus's token"}
      - {eval_time: 13m, alertname: StallwatchAbsent}
      - eval_time: 22m
        alertname: StallwatchAbsent
        exp_alerts:
          - exp_labels: {severity: page}
            exp_annotations: {summary: "No stallwatch server is scraped, so stalls may go unseen"}

  - name: a receiver that stays away or refuses is an alert, and one retry is none
    interval: 1m
    input_series:
      - {series: 'stallwatch_outbox_messages{instance="m", receiver="away"}', values: 0 1x20}
      - {series: 'stallwatch_deliveries_total{instance="m", receiver="away", result="retried"}', values: 0+1x20}
      - {series: 'stallwatch_outbox_messages{instance="m", receiver="hiccup"}', values: 0 1 0x20}
      - {series: 'stallwatch_deliveries_total{instance="m", receiver="hiccup", result="retried"}', values: 0 1x20}
      - {series: 'stallwatch_deliveries_total{instance="m", receiver="refuses", result="failed"}', values: 0x4 1x15}
    alert_rule_test:
      - {eval_time: 3m, alertname: StallwatchPagesUndelivered}
      - eval_time: 8m
        alertname: StallwatchPagesUndelivered
        exp_alerts:
          - exp_labels: {instance: m, receiver: away, severity: page}
            exp_annotations:
              summary: stallwatch cannot deliver to away
              description: &test stallwatch notify-test shows the error.
          - exp_labels: {instance: m, receiver: refuses, severity: page}
            exp_annotations: {summary: stallwatch cannot deliver to refuses, description: *test}

  - name: lasting faults of the monitor are notices, and brief ones are nothing
    interval: 1m
    input_series:
      - {series: 'stallwatch_database_up{instance="sick"}', values: 0x15}
      - {series: 'stallwatch_database_up{instance="well"}', values: 1x10 0 0 1 1}
      - {series: 'stallwatch_lag_seconds{instance="sick"}', values: 3x15}
      - {series: 'stallwatch_lag_seconds{instance="well"}', values: 0x10 9 9 0 0}
      - {series: 'stallwatch_diagnosis_errors_total{instance="sick"}', values: 0+5x15}
      - {series: 'stallwatch_diagnosis_errors_total{instance="well"}', values: 0 1x15}
      - {series: 'stallwatch_reports_total{instance="sick", result="denied"}', values: 0+12x15}
      - {series: 'stallwatch_reports_total{instance="well", result="denied"}', values: 0 3x15}
      - {series: 'stallwatch_reports_total{instance="well", result="accepted"}', values: 0+12x15}
    alert_rule_test:
      - eval_time: 12m
        alertname: StallwatchDatabaseDown
        exp_alerts:
          - exp_labels: &sick {instance: sick, severity: notice}
            exp_annotations: {summary: "stallwatch at sick still pages, but cannot store incidents"}
      - eval_time: 12m
        alertname: StallwatchOverloaded
        exp_alerts:
          - exp_labels: *sick
            exp_annotations: {summary: "stallwatch at sick is overloaded, so pages come late"}
      - eval_time: 12m
        alertname: StallwatchDiagnosisFailing
        exp_alerts:
          - exp_labels: *sick
            exp_annotations: {summary: stallwatch at sick fails to diagnose a job; its log says which}
      - eval_time: 12m
        alertname: StallwatchReportsRefused
        exp_alerts:
          - exp_labels: {instance: sick, result: denied, severity: notice}
            exp_annotations: {summary: stallwatch at sick refuses reports as denied}
