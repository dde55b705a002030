# Gives each server a name that lasts. A worker talks to all of them, so nothing is balanced.
apiVersion: v1
kind: Service
metadata:
  name: shardstep-server
  labels:
    app.kubernetes.io/name: shardstep
    app.kubernetes.io/component: server
spec:
  clusterIP: None
  # A restarted server is found at once, without waiting for a probe.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: shardstep
    app.kubernetes.io/component: server
  ports:
    - name: train
      port: 7100
      targetPort: train
    - name: http
      port: 7101
      targetPort: http
