# The router, at http://moerun:8080 in the namespace. There is one, since each would have its own
# record of which replica has which prefix.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moerun-router
spec:
  replicas: 1
  selector:
    matchLabels: {app: moerun-router}
  template:
    metadata:
      labels: {app: moerun-router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "29000"}
    spec:
      serviceAccountName: moerun-router
      terminationGracePeriodSeconds: 135
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: router
          image: moerun-router
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          args:
            # As in cluster.py, which gives the reasons.
            - --policy=cache_aware
            - --disable-tokenizer-autoload
            - --disable-load-monitoring
            - --history-backend=none
            - --health-check-interval-secs=2
            - --health-failure-threshold=2
            - --worker-startup-check-interval=1
            - --cb-timeout-duration-secs=5
            - --max-buffered-request-bytes=33554432
            - --log-level=error
            - --host=0.0.0.0
            - --port=8080
            - --prometheus-port=29000
            - --shutdown-grace-period-secs=120
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=8080
            - --selector=app=moerun
          ports:
            - {name: http, containerPort: 8080}
          resources:
            limits: {memory: 2Gi}
            requests: {cpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /liveness, port: http}
          lifecycle:
            preStop: # Lets the Service learn that the pod is going.
              exec: {command: [sleep, "5"]}
---
apiVersion: v1
kind: Service
metadata:
  name: moerun
spec:
  selector: {app: moerun-router}
  ports:
    - {name: http, port: 8080}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moerun-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moerun-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: moerun-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: moerun-router}
subjects:
  - {kind: ServiceAccount, name: moerun-router}
---
# Neither the replicas nor the router's routes for adding workers have a key, so only pods of this
# namespace may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: moerun
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [moerun, moerun-router]}
  ingress:
    - from:
        - podSelector: {}
