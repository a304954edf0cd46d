apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtllm-front
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: trtllm-front}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 4200 # it is not ready until a host is
  template:
    metadata:
      labels: {app.kubernetes.io/name: trtllm-front}
    spec:
      terminationGracePeriodSeconds: 330
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: trtllm-front}
      containers:
        - name: router
          image: trtllm-router-front
          args: [trtllm-router, serve, --config, /etc/trtllm-router/router.yaml]
          envFrom:
            - secretRef: {name: trtllm-front, optional: true} # TRTLLM_ROUTER_ADMIN_TOKEN
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: 2, memory: 2Gi}
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop: # it serves on until every node has stopped sending it new connections
              exec: {command: [sleep, "10"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/trtllm-router, readOnly: true}
            - {name: state, mountPath: /var/lib/trtllm-router}
            - {name: sockets, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: trtllm-front}
        - {name: state, emptyDir: {}}
        - {name: sockets, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: trtllm-front
spec:
  selector: {app.kubernetes.io/name: trtllm-front}
  ports:
    - {name: http, port: 8000}
    - {name: grpc, port: 8001, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: trtllm-front
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: trtllm-front}
