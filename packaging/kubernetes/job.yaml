# Four pods share one prewarm and publish it. They need no GPU.
#
#   kubectl create configmap opkiln --from-literal=OPKILN_REMOTE=s3://my-bucket/opkiln
#   kubectl create secret generic opkiln-signing --from-file=team.key
#   kubectl create secret generic opkiln-publisher --from-literal=AWS_ACCESS_KEY_ID=... \
#     --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: batch/v1
kind: Job
metadata:
  name: opkiln-prewarm
spec:
  completionMode: Indexed
  # Both are the N of --shard. Pods wait for each other's builds, so all must run at once.
  completions: 4
  parallelism: 4
  backoffLimit: 4
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: prewarm
          image: example.com/training:1  # The image that trains, with opkiln and NVRTC.
          command: [opkiln, prewarm]
          args:
            - --shard=$(JOB_COMPLETION_INDEX)/4
            - --arch=8.0;9.0
            - --cpu=x86-64-v3,x86-64-v4
          envFrom:
            - configMapRef: {name: opkiln}
            - secretRef: {name: opkiln-publisher}
          env:
            - {name: OPKILN_CACHE_DIR, value: /scratch/opkiln}
            - {name: OPKILN_SIGNING_KEY, value: /keys/team.key}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          volumeMounts:
            - {name: scratch, mountPath: /scratch}
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: scratch
          emptyDir: {}
        - name: keys
          secret: {secretName: opkiln-signing, defaultMode: 0400}
