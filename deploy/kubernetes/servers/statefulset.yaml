apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shardstep-server
spec:
  # Do not scale this under stored jobs: their checkpoints have to be resharded.
  replicas: 2
  serviceName: shardstep-server
  podManagementPolicy: Parallel
  # Each restart interrupts every job, so a change waits until you delete the pods.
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
      # Servers that share a node share its bandwidth.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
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
          # Patient, since a kill costs every job the steps since its checkpoint.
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
