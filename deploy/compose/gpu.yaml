# A CUDA worker. Needs the NVIDIA Container Toolkit and driver 580 or newer.
services:
  worker:
    image: paged-worker-cuda
    build:
      args: {DEVICE: cuda}
    environment:
      PAGED_KV_OFFLOADING_SIZE: ${PAGED_KV_OFFLOADING_SIZE:-8}  # GiB of host memory for KV
    volumes:
      - triton:/cache/triton
    deploy:
      resources:
        reservations:
          memory: ${WORKER_MEMORY:-16g}  # the size above, plus 8 GiB for the worker and its standby
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

volumes:
  triton:
