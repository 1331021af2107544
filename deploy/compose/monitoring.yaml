# Prometheus on http://127.0.0.1:9090, and Grafana with the dashboard on http://127.0.0.1:3000.
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/monitoring:/etc/prometheus:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:3000:3000
    environment:  # anyone may look, and there is no account with a default password
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ./deploy/monitoring/dashboard.json:/etc/grafana/dashboard.json:ro
      - ./deploy/monitoring/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro

volumes:
  prometheus:
