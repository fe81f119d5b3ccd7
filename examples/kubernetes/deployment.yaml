# One pod that serves several models from one GPU. See docs/guides/kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata: {name: ckptscope}
data:
  models.yaml: |
    listen: 0.0.0.0:8080
    host_ram: 64GiB
    store: /store
    drain: 60
    defaults: {ttl: 15m}
    models:
      chat:
        cmd: llama-server --port ${PORT} -m /models/chat.gguf -ngl 999
        preload: true
      code:
        cmd: llama-server --port ${PORT} -m /models/code.gguf -ngl 999
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: ckptscope}
spec:
  replicas: 1
  strategy: {type: Recreate} # a second pod would wait for ever for this one's GPU
  selector:
    matchLabels: {app: ckptscope}
  template:
    metadata:
      labels: {app: ckptscope}
    spec:
      terminationGracePeriodSeconds: 90
      shareProcessNamespace: true # so that the pod's first process reaps orphaned workers
      containers:
        - name: gateway
          image: your-engine-with-ckptscope
          command: [ckptscope, serve, /config/models.yaml]
          env:
            - name: CKPTSCOPE_API_KEY
              valueFrom:
                secretKeyRef: {name: ckptscope, key: api-key}
          ports: [{name: http, containerPort: 8080}]
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            limits: {nvidia.com/gpu: 1, cpu: "16", memory: 96Gi}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: store, mountPath: /store}
      volumes:
        - {name: config, configMap: {name: ckptscope}}
        - {name: models, persistentVolumeClaim: {claimName: models}}
        - {name: store, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: ckptscope}
spec:
  selector: {app: ckptscope}
  ports: [{name: http, port: 80, targetPort: http}]
