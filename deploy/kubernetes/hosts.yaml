# A Deployment and not a DaemonSet, since `kubectl drain` passes over a DaemonSet's pods and their disruption budget.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-hosts
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: trtllm-hosts}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a new pod needs the old one's GPUs
  progressDeadlineSeconds: 4200
  template:
    metadata:
      labels: {app.kubernetes.io/name: trtllm-hosts}
    spec:
      terminationGracePeriodSeconds: 330
      shareProcessNamespace: true # as process 1, the supervisor would not see SIGTERM during a download
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: trtllm-hosts}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: router
          image: trtllm-router
          # Not `command`, which would skip the entrypoint that sets NVIDIA's library paths.
          args: [trtllm-router, serve, --config, /etc/trtllm-router/router.yaml]
          envFrom:
            - secretRef: {name: trtllm-hosts, optional: true} # HF_TOKEN, TRTLLM_ROUTER_ADMIN_TOKEN
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: 16, memory: 128Gi}
            limits: {nvidia.com/gpu: 8}
          startupProbe: # an hour to download and load the model
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe: # patient, since the supervisor restarts the router and workers itself, and keeps the rest loaded
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: config, mountPath: /etc/trtllm-router, readOnly: true}
            - {name: state, mountPath: /var/lib/trtllm-router}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: trtllm-hosts}
        - name: state # downloaded models and stored adapters
          emptyDir: {}
        - name: shared-memory # NCCL needs more than a container's usual 64 MiB
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: trtllm-hosts
spec:
  clusterIP: None
  # The front judges readiness itself, and sooner than a cached DNS answer can.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: trtllm-hosts}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001}
    - {name: metrics, port: 8002}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trtllm-hosts
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: trtllm-hosts}
---
# Hosts ask for no API key, so inference reaches them only through the front.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trtllm-hosts
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: trtllm-hosts}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: trtllm-front}
      ports: [{port: http}, {port: grpc}]
    - ports: [{port: metrics}]
