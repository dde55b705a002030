# The servers, which outlive jobs. Make the two secrets first; git ignores them:
#
#     shardstep keygen --token deploy/kubernetes/servers/token
#     shardstep keygen --token deploy/kubernetes/servers/http-token
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - disruption-budget.yaml
  - service.yaml
  - statefulset.yaml
secretGenerator:
  - name: shardstep
    files: [token, http-token]
configMapGenerator:
  - name: shardstep-server
    files: [server.toml]
  # For workers. It must list each pod of the StatefulSet, in order.
  - name: shardstep-cluster
    literals:
      - SHARDSTEP_SERVERS=shardstep-server-0.shardstep-server:7100,shardstep-server-1.shardstep-server:7100,shardstep-server-2.shardstep-server:7100
# Jobs are applied apart from this, and find these by name.
generatorOptions:
  disableNameSuffixHash: true
