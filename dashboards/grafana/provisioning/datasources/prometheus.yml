# Leave this out if Grafana already has a Prometheus: the dashboards let you choose one.
apiVersion: 1
datasources:
  - name: Prometheus
    uid: stallwatch-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 15s
