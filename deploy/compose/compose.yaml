# A worker, Prometheus and Grafana on one machine:
#   APP=/directory/with/pipelines.py docker compose -f deploy/compose/compose.yaml up
# There is no TLS and no token, so ports are published on loopback only.
name: feedline
services:
  worker:
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: [serve, pipelines.py, --host=0.0.0.0, --insecure]
    ports: ["127.0.0.1:7070:7070"]
    volumes:
      - type: bind
        source: ${APP:?Set APP to the absolute path of the directory that contains pipelines.py and its data}
        target: /app
        read_only: true
    cap_drop: [ALL]
    stop_grace_period: 20s
  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../chart/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/feedline.json
    volumes:
      - ./datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ../chart/files/dashboard.json:/etc/grafana/feedline.json:ro
