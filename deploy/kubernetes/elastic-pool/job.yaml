# The workers of an elastic job. Their number may change at any time, and changes only the speed:
#
#     kubectl patch job shardstep-elastic --patch '{"spec": {"parallelism": 8}}'
#
# Without `completions`, the first worker that succeeds tells Kubernetes that the work is done.
# A Deployment would start finished workers again for ever.
apiVersion: batch/v1
kind: Job
metadata:
  name: shardstep-elastic
spec:
  parallelism: 3
  backoffLimit: 20
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      # These would only happen again.
      - action: FailJob
        onExitCodes:
          operator: In
          values: [64, 65, 76, 77, 78, 79]
      # A server stayed away, which is not this worker's fault.
      - action: Ignore
        onExitCodes:
          operator: In
          values: [75]
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardstep
        app.kubernetes.io/component: worker
    spec:
      restartPolicy: Never
      # A worker has nothing to save, and another repeats its slot.
      terminationGracePeriodSeconds: 5
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: shardstep:0.1.0
          command: [python, /opt/shardstep/examples/elastic.py]
          envFrom:
            - configMapRef:
                name: shardstep-cluster
          env:
            # More workers than slots would be idle.
            - name: SHARDSTEP_SLOTS
              value: "8"
            # A pod has one worker, and would see only its own GPU.
            - name: LOCAL_RANK
              value: "0"
            - name: SHARDSTEP_JOB
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            # Each shard is on two servers, so the job goes on when one is lost.
            - name: SHARDSTEP_REPLICAS
              value: "2"
            - name: SHARDSTEP_TOKEN_FILE
              value: /run/secrets/shardstep/token
            # Long enough for a server's pod and volume to move to another node.
            - name: SHARDSTEP_TIMEOUT
              value: "180"
            - name: OMP_NUM_THREADS
              value: "1"
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
            limits:
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: token
              mountPath: /run/secrets/shardstep
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: token
          secret:
            secretName: shardstep
            defaultMode: 0440
            items:
              - key: token
                path: token
        # For the processes of a DataLoader.
        - name: shm
          emptyDir:
            medium: Memory
