apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardstep-server
spec:
  # Three is the fewest of which a job with replicas can lose one. A stored job keeps its number of
  # servers until `shardstep jobs move` gives it another.
  replicas: 3
  serviceName: shardstep-server
  podManagementPolicy: Parallel
  # A rolling update would not wait for copies to be rebuilt, and interrupts jobs without replicas.
  # So a change waits until you delete the pods.
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels:
      app.kubernetes.io/name: shardstep
      app.kubernetes.io/component: server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shardstep
        app.kubernetes.io/component: server
    spec:
      # On SIGTERM the server saves every job, which it gives up after 24 s.
      terminationGracePeriodSeconds: 40
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      # A node for each server, so that the loss of a node takes only one copy of a shard.
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: shardstep
                  app.kubernetes.io/component: server
      containers:
        - name: server
          image: shardstep-server:0.1.0
          command:
            - shardstep-server
            - --config=/etc/shardstep/server.toml
            - --data-dir=/var/lib/shardstep/data
            - --token-file=/run/secrets/shardstep/token
            - --http-token-file=/run/secrets/shardstep/http-token
          ports:
            - name: train
              containerPort: 7100
            - name: http
              containerPort: 7101
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
          # Patient, since a kill costs a job without replicas the steps since its checkpoint.
          livenessProbe:
            httpGet:
              path: /livez
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              memory: 16Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /var/lib/shardstep
            - name: config
              mountPath: /etc/shardstep
            - name: secrets
              mountPath: /run/secrets/shardstep
      volumes:
        - name: config
          configMap:
            name: shardstep-server
        - name: secrets
          secret:
            secretName: shardstep
            defaultMode: 0440
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
