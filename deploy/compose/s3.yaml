# Serves the model from a local S3 server, as production would from AWS.
# The server has no published port, and its keys guard nothing but a copy of the model.
x-keys: &keys
  AWS_ACCESS_KEY_ID: local
  AWS_SECRET_ACCESS_KEY: local-only

x-client: &client
  <<: *keys
  AWS_SESSION_TOKEN: ""
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_EC2_METADATA_DISABLED: "true"

x-from-s3: &from-s3
  environment:
    <<: *client
    PAGED_MODEL: &url s3://models/${PAGED_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  depends_on:
    upload: {condition: service_completed_successfully}

services:
  frontend: *from-s3
  worker: *from-s3

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -dir=/data -s3 -master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=1024 -volume.max=0
    environment: *keys
    volumes:
      - s3:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://s3:8333/status"]
      interval: 2s
      retries: 60

  upload:
    build: {context: ., dockerfile: Dockerfile.frontend}
    entrypoint: [python, /upload_model.py, "${PAGED_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}", *url]
    environment:
      <<: *client
      HF_TOKEN:
    healthcheck: {disable: true}
    volumes:
      - ./deploy/upload_model.py:/upload_model.py:ro
      - models:/cache
    depends_on:
      s3: {condition: service_healthy}

volumes:
  s3:
