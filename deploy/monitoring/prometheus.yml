global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# Only frontends are scraped: they report their workers. Scrape each one, never their load balancer.
scrape_configs:
  - job_name: paged
    dns_sd_configs:
      - {names: [frontend], type: A, port: 8000}
