# Two servers and an elastic job on one host. In the repository's root:
#
#     export SHARDSTEP_TOKEN=$(openssl rand -hex 32)
#     docker compose -f deploy/container/compose.yaml up --build
name: shardstep

x-token: &token
  SHARDSTEP_TOKEN: ${SHARDSTEP_TOKEN:?set it to a long random secret}

x-server: &server
  image: shardstep-server:0.1.0
  pull_policy: never
  environment: *token
  healthcheck:
    test: [CMD, shardstep, status, "--servers=127.0.0.1:7100"]
    interval: 5s
  restart: unless-stopped
  # On SIGTERM the server saves every job, which it gives up after 24 s.
  stop_grace_period: 40s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server-0:
    <<: *server
    build:
      context: ../..
      dockerfile: deploy/container/Containerfile
      target: server
    # The status page.
    ports: ["127.0.0.1:7101:7101"]
    volumes: ["server-0:/var/lib/shardstep"]

  server-1:
    <<: *server
    volumes: ["server-1:/var/lib/shardstep"]

  worker:
    image: shardstep:0.1.0
    pull_policy: never
    build:
      context: ../..
      dockerfile: deploy/container/Containerfile
      target: worker
    environment:
      <<: *token
      SHARDSTEP_SERVERS: server-0:7100,server-1:7100
      SHARDSTEP_JOB: example
      SHARDSTEP_SLOTS: "4"
      OMP_NUM_THREADS: "1"
    depends_on:
      server-0: {condition: service_healthy}
      server-1: {condition: service_healthy}
    deploy:
      replicas: 3
    restart: on-failure:5
    # As process 1, Python would ignore SIGTERM.
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  server-0:
  server-1:
