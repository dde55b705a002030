# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]

tests:
  - name: a server that stays down is reported, and another service is not
    interval: 1m
    input_series:
      - series: 'up{job="shardstep", instance="a"}'
        values: 1 0 1 0 0 0
      - series: 'up{job="other", instance="b"}'
        values: 0x5
    alert_rule_test:
      - {alertname: ShardstepServerDown, eval_time: 1m, exp_alerts: []}
      - alertname: ShardstepServerDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: shardstep, instance: a}
            exp_annotations:
              summary: "a cannot be scraped. If it is down, jobs without replicas cannot step."

  - name: three restarts are reported, and one is not
    interval: 1m
    input_series:
      - series: 'shardstep_uptime_seconds{instance="a"}'
        values: 90 5 65 5 65 5
      - series: 'shardstep_uptime_seconds{instance="b"}'
        values: 90 5+60x4
    alert_rule_test:
      - {alertname: ShardstepServerRestarting, eval_time: 4m, exp_alerts: []}
      - alertname: ShardstepServerRestarting
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a has restarted 3 times in 30 minutes."

  - name: releases are compared within a cluster
    interval: 1m
    input_series:
      - series: 'shardstep_build_info{cluster="x", instance="a", version="1"}'
        values: 1x20
      - series: 'shardstep_build_info{cluster="x", instance="b", version="2"}'
        values: 1x20
      - series: 'shardstep_build_info{cluster="y", instance="c", version="3"}'
        values: 1x20
      - series: 'shardstep_build_info{cluster="y", instance="d", version="3"}'
        values: 1x20
    alert_rule_test:
      - {alertname: ShardstepMixedVersions, eval_time: 14m, exp_alerts: []}
      - alertname: ShardstepMixedVersions
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, cluster: x}
            exp_annotations:
              summary: "The servers run 2 different releases."

  - name: only a server that stays above 90% of its memory is reported
    interval: 1m
    input_series:
      - series: 'shardstep_memory_reserved_bytes{instance="a"}'
        values: 95x20
      - series: 'shardstep_memory_reserved_bytes{instance="b"}'
        values: 85x20
      - series: 'shardstep_memory_limit_bytes{instance="a"}'
        values: 100x20
      - series: 'shardstep_memory_limit_bytes{instance="b"}'
        values: 100x20
    alert_rule_test:
      - {alertname: ShardstepMemoryNearLimit, eval_time: 9m, exp_alerts: []}
      - alertname: ShardstepMemoryNearLimit
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a is at 95% of --memory."

  - name: only a server that stays above 90% of its jobs is reported
    interval: 1m
    input_series:
      - series: 'shardstep_jobs{instance="a"}'
        values: 95x20
      - series: 'shardstep_jobs{instance="b"}'
        values: 85x20
      - series: 'shardstep_job_limit{instance="a"}'
        values: 100x20
      - series: 'shardstep_job_limit{instance="b"}'
        values: 100x20
    alert_rule_test:
      - {alertname: ShardstepJobsNearLimit, eval_time: 9m, exp_alerts: []}
      - alertname: ShardstepJobsNearLimit
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a is at 95% of --max-jobs."

  - name: only a server that stays above 90% of its connections is reported
    interval: 1m
    input_series:
      - series: 'shardstep_connections{instance="a"}'
        values: 95x20
      - series: 'shardstep_connections{instance="b"}'
        values: 85x20
      - series: 'shardstep_connection_limit{instance="a"}'
        values: 100x20
      - series: 'shardstep_connection_limit{instance="b"}'
        values: 100x20
    alert_rule_test:
      - {alertname: ShardstepConnectionsNearLimit, eval_time: 9m, exp_alerts: []}
      - alertname: ShardstepConnectionsNearLimit
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a is at 95% of --max-connections."

  - name: denials that go on are reported, and one burst is not
    interval: 1m
    input_series:
      - series: 'shardstep_denied_connections_total{instance="a"}'
        values: 0+1x20
      - series: 'shardstep_denied_connections_total{instance="b"}'
        values: 0 50x19
    alert_rule_test:
      - {alertname: ShardstepDenyingConnections, eval_time: 5m, exp_alerts: []}
      - alertname: ShardstepDenyingConnections
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "a keeps denying connections. Its log says whose, and why."

  - name: a stalled job is reported, and a slow one is not
    interval: 1m
    input_series:
      - series: 'shardstep_job_seconds_since_step{job_name="a"}'
        values: 0+60x20
      - series: 'shardstep_job_seconds_since_step{job_name="b"}'
        values: 300x20
    alert_rule_test:
      - {alertname: ShardstepJobStalled, eval_time: 10m, exp_alerts: []}
      - alertname: ShardstepJobStalled
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: a}
            exp_annotations:
              summary: "a has made no step for 10 minutes. `shardstep status` says what it waits for."

  - name: a job that stays in an election or parked is reported, unless another server coordinates
    interval: 1m
    input_series:
      - series: 'shardstep_job_electing{job_name="a", instance="x"}'
        values: 0 1x5
      - series: 'shardstep_job_electing{job_name="b", instance="x"}'
        values: 0 1x5
      - series: 'shardstep_job_electing{job_name="c", instance="x"}'
        values: 0x6
      - series: 'shardstep_job_parked_shards{job_name="a", instance="x"}'
        values: 0x6
      - series: 'shardstep_job_parked_shards{job_name="b", instance="x"}'
        values: 0 2x5
      - series: 'shardstep_job_parked_shards{job_name="c", instance="x"}'
        values: 0 2x5
      - series: 'shardstep_job_step{job_name="b", instance="y"}'
        values: 0+100x6
    alert_rule_test:
      - {alertname: ShardstepNoCoordinator, eval_time: 1m, exp_alerts: []}
      - alertname: ShardstepNoCoordinator
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job_name: a}
            exp_annotations:
              summary: "a has no coordinator, and makes no steps. `shardstep status` says why."
          - exp_labels: {severity: critical, job_name: c}
            exp_annotations:
              summary: "c has no coordinator, and makes no steps. `shardstep status` says why."

  - name: copies that stay missing are reported, and those that are rebuilt are not
    interval: 1m
    input_series:
      - series: 'shardstep_job_missing_copies{job_name="a"}'
        values: 2x20
      - series: 'shardstep_job_missing_copies{job_name="b"}'
        values: 2x3 0x16
    alert_rule_test:
      - {alertname: ShardstepCopiesMissing, eval_time: 3m, exp_alerts: []}
      - alertname: ShardstepCopiesMissing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: a}
            exp_annotations:
              summary: "a is short of copies of its shards, so it may not survive the loss of a server."

  - name: a run that stays without a server is reported, and one that gets it back is not
    interval: 1m
    input_series:
      - series: 'shardstep_job_absent_servers{job_name="a"}'
        values: 1x20
      - series: 'shardstep_job_absent_servers{job_name="b"}'
        values: 1x3 0x16
    alert_rule_test:
      - {alertname: ShardstepJobWithoutServer, eval_time: 3m, exp_alerts: []}
      - alertname: ShardstepJobWithoutServer
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: a}
            exp_annotations:
              summary: "a runs without 1 of its servers. `shardstep status` says which."

  - name: a change of coordinator raises nothing
    interval: 1m
    input_series:
      - series: 'shardstep_job_step{job_name="a", instance="x"}'
        values: 1000+100x5 stale
      - series: 'shardstep_job_step{job_name="a", instance="y"}'
        values: _x7 1600+100x20
      - series: 'shardstep_job_skipped_steps_total{job_name="a", instance="x"}'
        values: 10+1x5 stale
      - series: 'shardstep_job_skipped_steps_total{job_name="a", instance="y"}'
        values: _x7 0+1x20
      - series: 'shardstep_job_electing{job_name="a", instance="y"}'
        values: 0x5 1 0x20
      - series: 'shardstep_job_parked_shards{job_name="a", instance="y"}'
        values: 0x5 2 0x20
    alert_rule_test:
      - {alertname: ShardstepNoCoordinator, eval_time: 6m, exp_alerts: []}
      - {alertname: ShardstepNoCoordinator, eval_time: 7m, exp_alerts: []}
      - {alertname: ShardstepSkippingSteps, eval_time: 17m, exp_alerts: []}

  - name: checkpoints that keep failing are reported, and one that recovers is not
    interval: 1m
    input_series:
      - series: 'shardstep_job_checkpoint_failing{job_name="a"}'
        values: 0 1x5
      - series: 'shardstep_job_checkpoint_failing{job_name="b"}'
        values: 0 1 0x4
    alert_rule_test:
      - {alertname: ShardstepCheckpointFailing, eval_time: 2m, exp_alerts: []}
      - alertname: ShardstepCheckpointFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job_name: a}
            exp_annotations:
              summary: "a cannot be saved. Check the servers' disks."

  - name: an old checkpoint is reported only if there are steps to lose
    interval: 1m
    input_series:
      - series: 'shardstep_job_checkpoint_timestamp_seconds{job_name="a"}'
        values: 60x90
      - series: 'shardstep_job_checkpoint_timestamp_seconds{job_name="b"}'
        values: 60x90
      - series: 'shardstep_job_checkpoint_step{job_name="a"}'
        values: 10x90
      - series: 'shardstep_job_checkpoint_step{job_name="b"}'
        values: 10x90
      - series: 'shardstep_job_step{job_name="a"}'
        values: 10+1x90
      - series: 'shardstep_job_step{job_name="b"}'
        values: 10x90
    alert_rule_test:
      - {alertname: ShardstepCheckpointOld, eval_time: 70m, exp_alerts: []}
      - alertname: ShardstepCheckpointOld
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: a}
            exp_annotations:
              summary: "a has no checkpoint from the last hour."

  - name: many lost workers are reported, and two are not
    interval: 1m
    input_series:
      - series: 'shardstep_job_workers_lost_total{job_name="a"}'
        values: 0+1x20
      - series: 'shardstep_job_workers_lost_total{job_name="b"}'
        values: 0 1 2x18
    alert_rule_test:
      - {alertname: ShardstepLosingWorkers, eval_time: 3m, exp_alerts: []}
      - alertname: ShardstepLosingWorkers
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: a}
            exp_annotations:
              summary: "a has lost more than 5 workers in 15 minutes."

  - name: skipping a fifth of the steps is reported, and a hundredth is not
    interval: 1m
    input_series:
      - series: 'shardstep_job_skipped_steps_total{job_name="a"}'
        values: 0+20x20
      - series: 'shardstep_job_skipped_steps_total{job_name="b"}'
        values: 0+1x20
      - series: 'shardstep_job_step{job_name="a"}'
        values: 0+100x20
      - series: 'shardstep_job_step{job_name="b"}'
        values: 0+100x20
    alert_rule_test:
      - {alertname: ShardstepSkippingSteps, eval_time: 9m, exp_alerts: []}
      - alertname: ShardstepSkippingSteps
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job_name: a}
            exp_annotations:
              summary: "a skips over a tenth of its steps for non-finite gradients."
