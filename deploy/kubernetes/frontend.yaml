apiVersion: apps/v1
kind: Deployment
metadata:
  name: frontend
spec:
  replicas: 2
  selector:
    matchLabels: {app: paged-frontend}
  template:
    metadata:
      labels: {app: paged-frontend}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 600  # lets open streams end
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: frontend
          image: paged-frontend
          args: [frontend]
          envFrom:
            - configMapRef: {name: paged}
            - secretRef: {name: paged}
          env:
            - {name: PAGED_WORKERS, value: "tcp://worker:5555"}
            - {name: PAGED_RESUME_TIMEOUT, value: "540"}
            - {name: PAGED_SHUTDOWN_TIMEOUT, value: "585"}
            - {name: PAGED_ALLOWED_HOSTS, value: "frontend,frontend.paged,*.svc,*.svc.cluster.local"}  # used with no API key
          ports:
            - {name: http, containerPort: 8000}
          # Never /health: with the workers down, it would take out every frontend and the streams that they hold.
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 2, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}}  # until the Service stops sending new requests
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: frontend
spec:
  selector: {app: paged-frontend}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: frontend
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: paged-frontend}
