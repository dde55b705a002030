# Shardstep's jobs are in the label job_name, since `job` is Prometheus's own.
groups:
  - name: shardstep-servers
    rules:
      - alert: ShardstepServerDown
        expr: up{job="shardstep"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. If it is down, jobs without replicas cannot step."

      - alert: ShardstepServerRestarting
        expr: resets(shardstep_uptime_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 30 minutes."

      - alert: ShardstepMixedVersions
        expr: count by (cluster) (count by (cluster, version) (shardstep_build_info)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The servers run {{ $value }} different releases."

      - alert: ShardstepMemoryNearLimit
        expr: shardstep_memory_reserved_bytes / shardstep_memory_limit_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of --memory."

      - alert: ShardstepJobsNearLimit
        expr: shardstep_jobs / shardstep_job_limit > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of --max-jobs."

      - alert: ShardstepConnectionsNearLimit
        expr: shardstep_connections / shardstep_connection_limit > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of --max-connections."

      - alert: ShardstepDenyingConnections
        expr: rate(shardstep_denied_connections_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps denying connections. Its log says whose, and why."

  - name: shardstep-jobs
    rules:
      - alert: ShardstepJobStalled
        expr: max by (cluster, job_name) (shardstep_job_seconds_since_step) > 600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has made no step for 10 minutes. `shardstep status` says what it waits for."

      # ShardstepJobStalled cannot tell, since only a coordinator reports steps. Workers that
      # reach too few servers begin no election, so then the shards are only parked.
      - alert: ShardstepNoCoordinator
        expr: |
          max by (cluster, job_name) (shardstep_job_electing + shardstep_job_parked_shards) > 0
          unless
          max by (cluster, job_name) (shardstep_job_step)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} has no coordinator, and makes no steps. `shardstep status` says why."

      # `for` gives a lost server's copies the time to be rebuilt.
      - alert: ShardstepCopiesMissing
        expr: max by (cluster, job_name) (shardstep_job_missing_copies) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} is short of copies of its shards, so it may not survive the loss of a server."

      # Also a server that Prometheus can reach and the others cannot.
      - alert: ShardstepJobWithoutServer
        expr: max by (cluster, job_name) (shardstep_job_absent_servers) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} runs without {{ $value }} of its servers. `shardstep status` says which."

      - alert: ShardstepCheckpointFailing
        expr: max by (cluster, job_name) (shardstep_job_checkpoint_failing) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_name }} cannot be saved. Check the servers' disks."

      # A job that has not changed since its checkpoint needs no other. `for` gives a job that has
      # resumed from an old checkpoint the time to take its first.
      - alert: ShardstepCheckpointOld
        expr: |
          time() - max by (cluster, job_name) (shardstep_job_checkpoint_timestamp_seconds) > 3600
          and
          max by (cluster, job_name) (shardstep_job_step)
            > max by (cluster, job_name) (shardstep_job_checkpoint_step)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has no checkpoint from the last hour."

      - alert: ShardstepLosingWorkers
        expr: max by (cluster, job_name) (increase(shardstep_job_workers_lost_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} has lost more than 5 workers in 15 minutes."

      # A GradScaler skips a few steps by design.
      - alert: ShardstepSkippingSteps
        expr: |
          max by (cluster, job_name) (increase(shardstep_job_skipped_steps_total[10m]))
            > 0.1 * max by (cluster, job_name) (clamp_min(delta(shardstep_job_step[10m]), 0))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_name }} skips over a tenth of its steps for non-finite gradients."
