# Many GPU machines behind one endpoint, with KubeRay. See docs/guides/kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata: {name: ckptscope-ray}
data:
  models.yaml: |
    listen: 0.0.0.0:8081
    host_ram: 128GiB
    store: /store
    drain: 60
    defaults: {ttl: 15m, cwd: /models}
    models:
      chat:
        cmd: llama-server --port ${PORT} -m chat.gguf -ngl 999
        memory: 20GiB
        pin: true
      code:
        cmd: llama-server --port ${PORT} -m code.gguf -ngl 999
        memory: 40GiB
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: ckptscope}
spec:
  headGroupSpec:
    rayStartParams: {num-cpus: "0"} # so that no model is placed on the head
    template:
      metadata:
        labels: {app: ckptscope-ray}
      spec:
        terminationGracePeriodSeconds: 90
        containers:
          - name: head
            image: your-engine-with-ckptscope
            lifecycle:
              preStop: # the gateway needs Ray while it drains
                exec: {command: [sleep, "75"]}
            resources:
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts: [{name: ray, mountPath: /tmp/ray}]
          - name: gateway
            image: your-engine-with-ckptscope
            command: [ckptscope, serve, /config/models.yaml, --ray, "127.0.0.1:6379"]
            env:
              - name: CKPTSCOPE_API_KEY
                valueFrom:
                  secretKeyRef: {name: ckptscope, key: api-key}
            ports: [{name: http, containerPort: 8081}]
            # No readiness probe: /health fails until a worker joins, and they join through this pod.
            startupProbe:
              httpGet: {path: /, port: http}
              periodSeconds: 5
              failureThreshold: 60
            livenessProbe:
              httpGet: {path: /, port: http}
              timeoutSeconds: 5
            resources:
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts:
              - {name: config, mountPath: /config}
              - {name: ray, mountPath: /tmp/ray}
        volumes:
          - {name: config, configMap: {name: ckptscope-ray}}
          - {name: ray, emptyDir: {}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 3
      minReplicas: 1
      maxReplicas: 25
      rayStartParams: {}
      template:
        spec:
          shareProcessNamespace: true
          containers:
            - name: worker
              image: your-engine-with-ckptscope
              resources:
                limits: {nvidia.com/gpu: 2, cpu: "32", memory: 192Gi}
              volumeMounts:
                - {name: models, mountPath: /models, readOnly: true}
                - {name: store, mountPath: /store}
          volumes:
            - {name: models, persistentVolumeClaim: {claimName: models}}
            - {name: store, persistentVolumeClaim: {claimName: store}}
---
apiVersion: v1
kind: Service
metadata: {name: ckptscope-ray}
spec:
  selector: {app: ckptscope-ray}
  ports: [{name: http, port: 80, targetPort: http}]
