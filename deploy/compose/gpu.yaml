# A CUDA worker. Needs the NVIDIA Container Toolkit and driver 580 or newer.
services:
  worker:
    image: paged-worker-cuda
    build:
      args: {DEVICE: cuda}
    volumes:
      - triton:/cache/triton
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

volumes:
  triton:
