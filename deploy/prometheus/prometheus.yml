# A whole configuration for two servers. Copy its parts into your own.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The rule ShardstepServerDown looks for this name.
  - job_name: shardstep
    authorization:
      # The servers' HTTP token, beside this file. It can read their state and change nothing.
      credentials_file: http-token
    static_configs:
      - targets: [server-0:7101, server-1:7101]
        # The rules compare the servers that share this label.
        labels:
          cluster: main
