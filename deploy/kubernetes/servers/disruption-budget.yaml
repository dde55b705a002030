# A job with replicas goes on with two of the three servers, so nodes are drained one at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shardstep-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: shardstep
      app.kubernetes.io/component: server
