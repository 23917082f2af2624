route:
  receiver: team
  group_by: ["..."]
  group_wait: 0s
  routes:
    # The server sends each stall itself, sooner and with its diagnosis.
    - matchers: ['alertname="StallwatchJobIncident"']
      receiver: nobody

receivers:
  # Alerts show at http://localhost:9093. To be paged, add a way to this receiver:
  #   webhook_configs:
  #     - url: https://example.org/hook
  - name: team
  - name: nobody
