# Only StallwatchDown depends on the name of the scrape job, which it takes to be "stallwatch".
groups:
  - name: stallwatch-jobs
    rules:
      # One series for each job, even while two replicas both have it.
      - record: training_job:stallwatch_job_info:max
        expr: |
          max by (training_job, user, partition, account) (
            topk by (training_job) (1, stallwatch_job_info)
          )

      # The sum over time of this is the rank time lost to stalls.
      - record: training_job:stallwatch_idle_ranks:max
        expr: |
          max by (training_job) (stallwatch_job_world_size)
          * on (training_job) max by (training_job) (stallwatch_job_state{state="stalled"})
          * on (training_job) group_left (user, partition, account)
          training_job:stallwatch_job_info:max

      - record: user:stallwatch_idle_ranks:sum
        expr: sum by (user) (training_job:stallwatch_idle_ranks:max)

      - record: partition:stallwatch_idle_ranks:sum
        expr: sum by (partition) (training_job:stallwatch_idle_ranks:max)

      - record: host:stallwatch_blaming_jobs:count
        expr: count by (host) (max by (host, training_job) (stallwatch_rank_blamed) == 1)

      # No "for": the server has already waited. The kind is no label, because a better diagnosis
      # of the same stall would then resolve this alert and fire another.
      - alert: StallwatchJobIncident
        expr: |
          training_job:stallwatch_job_info:max
          and on (training_job) stallwatch_job_incident{severity="page"}
        labels:
          severity: page
        annotations:
          summary: >-
            {{ $labels.training_job }} needs a look:
            {{- range printf "max by (kind) (stallwatch_job_incident{severity='page',training_job=%q})"
            $labels.training_job | query | sortByLabel "kind" }} {{ .Labels.kind }}{{ end }}
          description: For the rank, the line and the fix, run stallwatch why {{ $labels.training_job }}.

      - alert: StallwatchJobSilent
        expr: |
          training_job:stallwatch_job_info:max
          and on (training_job) (min by (training_job) (stallwatch_job_state{state="unknown"}) == 1)
        for: 10m
        labels:
          severity: notice
        annotations:
          summary: "{{ $labels.training_job }} no longer reports, so a stall would go unseen"

  - name: stallwatch-monitor
    rules:
      - alert: StallwatchDown
        expr: up{job="stallwatch"} == 0
        for: 2m
        labels:
          severity: page
        annotations:
          summary: stallwatch at {{ $labels.instance }} is down, or refuses Prometheus's token

      # For a target that service discovery has dropped, or that goes by another name.
      - alert: StallwatchAbsent
        expr: absent(stallwatch_database_up) unless on () up{job="stallwatch"} == 0
        for: 5m
        labels:
          severity: page
        annotations:
          summary: No stallwatch server is scraped, so stalls may go unseen

      - alert: StallwatchPagesUndelivered
        expr: |
          max by (instance, receiver) (min_over_time(stallwatch_outbox_messages[5m])) > 0
          and on (instance, receiver) increase(stallwatch_deliveries_total{result="retried"}[10m]) > 0
          or
          max by (instance, receiver) (increase(stallwatch_deliveries_total{result="failed"}[15m])) > 0
        labels:
          severity: page
        annotations:
          summary: stallwatch cannot deliver to {{ $labels.receiver }}
          description: stallwatch notify-test shows the error.

      - alert: StallwatchDiagnosisFailing
        expr: increase(stallwatch_diagnosis_errors_total[5m]) > 0
        for: 10m
        labels:
          severity: notice
        annotations:
          summary: stallwatch at {{ $labels.instance }} fails to diagnose a job; its log says which

      - alert: StallwatchDatabaseDown
        expr: stallwatch_database_up == 0
        for: 5m
        labels:
          severity: notice
        annotations:
          summary: stallwatch at {{ $labels.instance }} still pages, but cannot store incidents

      - alert: StallwatchOverloaded
        expr: stallwatch_lag_seconds > 2
        for: 5m
        labels:
          severity: notice
        annotations:
          summary: stallwatch at {{ $labels.instance }} is overloaded, so pages come late

      - alert: StallwatchReportsRefused
        expr: rate(stallwatch_reports_total{result!~"accepted|overtaken"}[5m]) > 0
        for: 10m
        labels:
          severity: notice
        annotations:
          summary: stallwatch at {{ $labels.instance }} refuses reports as {{ $labels.result }}
