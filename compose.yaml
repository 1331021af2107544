# The API on http://127.0.0.1:8000, with one CPU worker: docker compose up
# Settings (PAGED_MODEL, PAGED_API_KEY, HF_TOKEN and so on) go in .env. Overrides are in deploy/compose.
name: paged

x-paged: &paged
  init: true
  restart: unless-stopped
  stop_grace_period: 120s
  env_file:
    - {path: .env, required: false}
  volumes:
    - models:/cache
    - secret:/etc/paged:ro
  depends_on:
    secret: {condition: service_completed_successfully}

services:
  frontend:
    <<: *paged
    build: {context: ., dockerfile: Dockerfile.frontend}
    environment:
      PAGED_HOST: 0.0.0.0
      PAGED_PORT: "8000"
      PAGED_SHUTDOWN_TIMEOUT: "110"
      PAGED_ALLOWED_HOSTS: ${PAGED_ALLOWED_HOSTS:-frontend}  # the name by which other containers call it
      PAGED_WORKERS: tcp://worker:5555
      PAGED_RESUME_TIMEOUT: ${PAGED_RESUME_TIMEOUT:-300}
    ports:
      - 127.0.0.1:${PAGED_PORT:-8000}:8000

  worker:
    <<: *paged
    build:
      context: .
      dockerfile: Dockerfile.worker
      args: {DEVICE: cpu}
    environment:
      PAGED_SHUTDOWN_TIMEOUT: "110"
      PAGED_KV_OFFLOADING_SIZE: ${PAGED_KV_OFFLOADING_SIZE:-0}  # GiB of host memory for KV. Add them to the memory below
    deploy:
      resources:
        reservations:
          memory: ${WORKER_MEMORY:-2g}

  # Writes a random link secret, once, to the .env file that the other two read.
  secret:
    build: {context: ., dockerfile: Dockerfile.frontend}
    entrypoint:
      - sh
      - -c
      - test -s .env || (umask 077; python -c 'import secrets; print("PAGED_LINK_SECRET=" + secrets.token_hex())' > .env)
    healthcheck: {disable: true}
    network_mode: none
    volumes:
      - secret:/etc/paged

volumes:
  models:
  secret:
