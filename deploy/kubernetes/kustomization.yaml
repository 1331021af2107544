apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: paged

resources:
  - frontend.yaml
  - worker.yaml

# Name your own registry and tags here.
images:
  - {name: paged-frontend, newName: registry.example.com/paged-frontend, newTag: 0.2.0}
  - {name: paged-worker, newName: registry.example.com/paged-worker, newTag: 0.2.0}

# Settings of both sides. Those of one side go in its Deployment, so that changing them restarts that side alone.
configMapGenerator:
  - name: paged
    literals:
      - PAGED_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - PAGED_LOG_FORMAT=json
