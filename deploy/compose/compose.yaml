# The server with Prometheus, Alertmanager and Grafana. First run ./make-secrets.
name: stallwatch

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  stallwatch:
    <<: *service
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    image: stallwatch:0.1.0
    command: [serve, --config, /etc/stallwatch/stallwatch.toml]
    environment:
      STALLWATCH_PUBLIC_URL: ${STALLWATCH_PUBLIC_URL:-http://localhost:8642}
    read_only: true
    tmpfs: [/tmp]
    ports: ["8642:8642"]
    ulimits:
      nofile: 262144
    secrets: [report_token, read_token, admin_token]
    volumes:
      - ./stallwatch.toml:/etc/stallwatch/stallwatch.toml:ro
      - stallwatch:/data
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:8642/healthz")

  # These two ask for no password, so only this host reaches them.
  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    secrets: [read_token]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../../dashboards/prometheus/rules.yml:/etc/prometheus/rules.yml:ro
      - prometheus:/prometheus

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager

  grafana:
    <<: *service
    image: grafana/grafana:11.6.0
    ports: ["3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana_password
    secrets: [grafana_password]
    volumes:
      - ../../dashboards/grafana/provisioning:/etc/grafana/provisioning:ro
      - ../../dashboards/grafana:/var/lib/grafana/dashboards/stallwatch:ro
      - grafana:/var/lib/grafana

secrets:
  report_token: {file: ./secrets/report_token}
  read_token: {file: ./secrets/read_token}
  admin_token: {file: ./secrets/admin_token}
  grafana_password: {file: ./secrets/grafana_password}

volumes:
  stallwatch:
  prometheus:
  alertmanager:
  grafana:
