apiVersion: apps/v1
kind: Deployment
metadata: {name: router}
spec:
  replicas: 2
  selector: {matchLabels: {app: router}}
  template:
    metadata: {labels: {app: router}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: nginx
          image: nginx:1.28-alpine
          command:  # the file listens on loopback, and a pod has to listen on its own address
            - sh
            - -c
            - sed s/127.0.0.1:8080/8080/ /config/nginx.conf > /tmp/nginx.conf && exec nginx -c /tmp/nginx.conf -g 'daemon off;'
          ports: [{containerPort: 8080}]
          readinessProbe: {tcpSocket: {port: 8080}}
          resources: {requests: {cpu: 250m, memory: 256Mi}}
          securityContext: {runAsNonRoot: true, runAsUser: 101, allowPrivilegeEscalation: false}
          volumeMounts: [{name: config, mountPath: /config}]
      volumes: [{name: config, configMap: {name: router}}]
---
apiVersion: v1
kind: Service
metadata: {name: router}
spec:
  selector: {app: router}
  ports: [{port: 8080}]
---
# vLLM has no key here, so only the shim may reach the router, and only the router vLLM.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: router}
spec:
  podSelector: {matchLabels: {app: router}}
  ingress: [{from: [{podSelector: {matchLabels: {app: oneletter}}}]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: vllm}
spec:
  podSelector: {matchLabels: {app: vllm}}
  ingress: [{from: [{podSelector: {matchLabels: {app: router}}}]}]
