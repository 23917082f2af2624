apiVersion: 1
providers:
  - name: stallwatch
    folder: stallwatch
    type: file
    options:
      # Where cluster.json and job.json are mounted or copied.
      path: /var/lib/grafana/dashboards/stallwatch
