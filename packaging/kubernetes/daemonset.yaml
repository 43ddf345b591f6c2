# Fetches what job.yaml published into /var/cache/opkiln on every GPU node, new ones included.
# Until all of it is there the init container fails, and is run again.
#
#   kubectl create configmap opkiln-trusted --from-file=team.pub
#   kubectl create secret generic opkiln-reader --from-literal=AWS_ACCESS_KEY_ID=... \
#     --from-literal=AWS_SECRET_ACCESS_KEY=...
#
# Training pods mount that folder read-only, and set OPKILN_BASE_CACHE and OPKILN_TRUSTED_KEYS.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: opkiln-fill
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: opkiln-fill}
  template:
    metadata:
      labels: {app.kubernetes.io/name: opkiln-fill}
    spec:
      automountServiceAccountToken: false
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: prewarm
          image: example.com/training:1
          command: [opkiln, prewarm]
          args:
            - --arch=8.0;9.0
            - --cpu=x86-64-v3,x86-64-v4
          envFrom:
            - configMapRef: {name: opkiln}
            - secretRef: {name: opkiln-reader}
          env:
            - {name: OPKILN_CACHE_DIR, value: /var/cache/opkiln}
            - {name: OPKILN_TRUSTED_KEYS, value: /keys/team.pub}
            - {name: OPKILN_NO_COMPILE, value: "1"}
          volumeMounts:
            - {name: store, mountPath: /var/cache/opkiln}
            - {name: keys, mountPath: /keys, readOnly: true}
        - name: share
          image: example.com/training:1
          command: [chmod, -R, a+rX, /var/cache/opkiln]
          volumeMounts:
            - {name: store, mountPath: /var/cache/opkiln}
      containers:
        - name: idle
          image: example.com/training:1
          command: [sleep, infinity]
          resources:
            requests: {cpu: 1m, memory: 8Mi}
      terminationGracePeriodSeconds: 1
      volumes:
        - name: store
          hostPath: {path: /var/cache/opkiln, type: DirectoryOrCreate}
        - name: keys
          configMap: {name: opkiln-trusted}
