# Replicas of one model, a card each. For another model, copy this with other names: the router
# finds every pod that has the label app=moerun.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: moerun-gpt-oss
spec:
  serviceName: moerun-gpt-oss
  replicas: 2
  podManagementPolicy: Parallel
  minReadySeconds: 15 # So that the router has taken up one replica before an update stops the next.
  selector:
    matchLabels: {app: moerun, model: gpt-oss}
  template:
    metadata:
      labels: {app: moerun, model: gpt-oss}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 135 # The pause, --drain, and a margin.
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: moerun
          image: moerun
          args: [serve, openai/gpt-oss-20b, --device=cuda, --host=0.0.0.0, --drain=120, --log=json]
          ports:
            - {name: http, containerPort: 8080}
          resources:
            # Cached prefixes take up to a quarter of the host memory that the limit leaves.
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
            requests: {cpu: 2}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
          # /health is 503 during the download and the load, which get an hour, and while draining.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # Lets the router learn that the pod is going.
              exec: {command: [sleep, "5"]}
  volumeClaimTemplates:
    - metadata:
        name: models
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 40Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: moerun-gpt-oss
spec:
  clusterIP: None
  selector: {app: moerun, model: gpt-oss}
  ports:
    - {name: http, port: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moerun-gpt-oss
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: moerun, model: gpt-oss}
