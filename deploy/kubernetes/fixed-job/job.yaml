# A fixed job with a GPU for each rank. The pod's index is its rank.
#
# When one rank is lost, the others exit with 75. So every pod is replaced, and together they
# resume from the checkpoint. Only the rank that caused it uses up a retry.
apiVersion: batch/v1
kind: Job
metadata:
  name: shardstep-fixed
spec:
  completionMode: Indexed
  # These two and WORLD_SIZE must be equal.
  completions: 4
  parallelism: 4
  # With one count for the whole Job, each rank's exit would double the delay before the restart.
  backoffLimitPerIndex: 5
  # The job cannot go on without a rank.
  maxFailedIndexes: 0
  # Never two pods of one rank.
  podReplacementPolicy: Failed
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
          # Your image, made from the Containerfile's, and your script.
          image: shardstep:0.1.0
          command: [python, train.py]
          envFrom:
            - configMapRef:
                name: shardstep-cluster
          env:
            - name: WORLD_SIZE
              value: "4"
            # A pod has one worker, and sees only its own GPU.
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
            # Long enough for the last rank to get a node and the image.
            - name: SHARDSTEP_TIMEOUT
              value: "600"
            - name: OMP_NUM_THREADS
              value: "4"
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1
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
