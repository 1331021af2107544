apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # A rollout needs no spare GPU: streams move to another worker with the same weights, or finish on the old one.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: paged-worker}
  template:
    metadata:
      labels: {app: paged-worker}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120  # lets the streams end that no other worker can take
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: paged-worker
          args: [worker]
          envFrom:
            - configMapRef: {name: paged}
            - secretRef: {name: paged}
          env:
            - {name: PAGED_SHUTDOWN_TIMEOUT, value: "110"}
            - {name: PAGED_KV_OFFLOADING_SIZE, value: "16"}  # GiB of host memory for KV
          ports:
            - {name: link, containerPort: 5555}
          startupProbe:  # 15 minutes to download, load and warm up
            exec: {command: [paged, probe, "tcp://127.0.0.1:5555"]}
            timeoutSeconds: 10
            failureThreshold: 90
          livenessProbe:  # 15 minutes too, since the container replaces a dead or frozen worker itself, and may load again
            exec: {command: [paged, probe, "tcp://127.0.0.1:5555"]}
            timeoutSeconds: 10
            periodSeconds: 15
            failureThreshold: 60
          resources:
            requests: {cpu: "2", memory: 24Gi}  # the size above, plus 8 GiB for the worker and its standby
            limits: {nvidia.com/gpu: 1}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: cache, emptyDir: {}}  # weights and compiled kernels outlive a crash of the container
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}  # NCCL's, with tensor parallelism
---
# Headless, so that DNS lists every pod. Frontends see for themselves when one is ready.
apiVersion: v1
kind: Service
metadata:
  name: worker
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: paged-worker}
  ports:
    - {name: link, port: 5555}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: paged-worker}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: worker
spec:
  podSelector:
    matchLabels: {app: paged-worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: paged-frontend}
      ports:
        - {port: 5555}
---
# The metric comes from deploy/monitoring/prometheus-adapter.yaml. Without it, there is one worker.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: External
      external:
        metric: {name: queue_depth}
        target: {type: AverageValue, averageValue: "8"}
  behavior:
    scaleDown:  # an empty queue may only mean that there are enough workers, so shed them slowly
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
