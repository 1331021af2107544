"""What the frontend reports about itself: Prometheus metrics and OpenTelemetry traces."""
