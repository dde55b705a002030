#!/usr/bin/env bash
# Trains in one Slurm allocation, with a server on each node and a worker for each task.
#
#     sbatch --job-name=NAME --nodes=2 --ntasks-per-node=8 --time=4:00:00 train.sh PROGRAM [ARGUMENT...]
#
# Two minutes before the time limit the job is saved and requeued, and its next run resumes. It is
# also requeued if it loses a process. docs/reference/deployment.md lists the variables that this reads.
#
# Slurm runs a copy of this file, so it cannot source another.
#
#SBATCH --job-name=shardstep
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

say() { echo "shardstep: $*" >&2; }

if [[ -z ${SLURM_JOB_ID:-} || $# == 0 ]]; then
  say "usage: sbatch [OPTION...] train.sh PROGRAM [ARGUMENT...]"
  exit 64
fi

readonly RUN_AGAIN=75
readonly max_requeues=${SHARDSTEP_MAX_REQUEUES:-3}
readonly servers_per_node=${SHARDSTEP_SERVERS_PER_NODE:-1}
readonly worker_count=${SLURM_NTASKS:-$SLURM_JOB_NUM_NODES}
if [[ ! $max_requeues =~ ^(0|[1-9][0-9]*)$ || ! $servers_per_node =~ ^[1-9][0-9]*$ ]]; then
  say "SHARDSTEP_MAX_REQUEUES is $max_requeues and SHARDSTEP_SERVERS_PER_NODE is $servers_per_node." \
    "They must be whole numbers, from 0 and from 1."
  exit 64
fi

# The default job has the id in its name, so that only a requeue resumes it.
if [[ $SLURM_JOB_NAME == shardstep ]]; then SLURM_JOB_NAME+=-$SLURM_JOB_ID; fi
export SHARDSTEP_JOB=${SHARDSTEP_JOB:-$SLURM_JOB_NAME}
export SHARDSTEP_DATA_DIR=${SHARDSTEP_DATA_DIR:-$PWD/shardstep-data/$SHARDSTEP_JOB}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}} PYTHONUNBUFFERED=1
# Workers would take these before Slurm's own.
unset RANK LOCAL_RANK WORLD_SIZE

# The token, the server list and the workers' exit codes. Only `failures` outlives a requeue.
readonly state=$SHARDSTEP_DATA_DIR/slurm-$SLURM_JOB_ID
failures=$(cat "$state/failures" 2>/dev/null || echo 0)
rm -rf "$state"
mkdir -p "$SHARDSTEP_DATA_DIR"
mkdir -m 700 "$state"
echo "$failures" >"$state/failures"

servers='' workers='' warned='' cancelled=''
trap 'warned=yes' USR1
trap 'cancelled=yes' TERM

alive() { [[ -n $1 ]] && kill -0 "$1" 2>/dev/null; }

# Sends the signal $3 to the tasks of the step named $1, and waits for its srun, whose process id is
# $2. Signalling srun itself kills the tasks, so that is only for those that outstay 40 s.
stop_step() {
  local step='' deadline=$((SECONDS + 40))
  while alive "$2"; do
    if [[ -z $step ]]; then
      step=$(squeue --noheader --steps --jobs="$SLURM_JOB_ID" --format='%i %j' |
        awk -v name="$1" '$2 == name { print $1 }') || true
      if [[ -n $step ]]; then scancel --signal="$3" "$step" || true; fi
    fi
    if ((SECONDS > deadline)); then kill "$2" || true; fi
    sleep 1 || true
  done
}

# One task of the server step. Port 0 lets several jobs share a node.
# shellcheck disable=SC2317  # srun calls it.
server_task() {
  echo "node $SLURMD_NODENAME"
  exec shardstep-server --listen='*:0' --data-dir="$SHARDSTEP_DATA_DIR/server-$SLURM_PROCID" \
    --threads="$((SLURM_CPUS_ON_NODE > $1 ? SLURM_CPUS_ON_NODE / $1 : 1))" \
    ${SHARDSTEP_SERVER_CONFIG:+"--config=$SHARDSTEP_SERVER_CONFIG"}
}

# One task of the worker step. srun gives only the highest exit code, in which the 75 of the
# workers that lost a rank would hide that rank's own error.
# shellcheck disable=SC2317  # srun calls it.
worker_task() {
  export LOCAL_RANK=$SLURM_LOCALID
  # With --gpus-per-task or --gpu-bind, a task sees only its own GPUs and counts them from 0.
  local gpus
  IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-}"
  if ((${#gpus[@]} > 0)); then LOCAL_RANK=$((LOCAL_RANK % ${#gpus[@]})); fi
  trap : TERM
  "${@:2}"
  set -- "$1" "$?"
  echo "$2" >"$1/exit-$SLURM_PROCID"
  exit "$2"
}

# Sets SHARDSTEP_SERVERS, and returns the servers' exit code if they do not start.
start_servers() {
  local count=$((SLURM_JOB_NUM_NODES * servers_per_node)) output=$state/server-output
  unset SHARDSTEP_TOKEN SHARDSTEP_KEY SHARDSTEP_KEY_FILE
  export SHARDSTEP_TOKEN_FILE=$state/token
  shardstep keygen --token "$SHARDSTEP_TOKEN_FILE" >/dev/null || return

  : >"$output"
  srun --job-name=servers --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$count" \
    --ntasks-per-node="$servers_per_node" --overlap --whole --cpu-bind=none --kill-on-bad-exit=0 \
    --wait=0 --label bash -c "$(declare -f server_task); server_task $servers_per_node" >>"$output" &
  servers=$!
  local deadline=$((SECONDS + 120))
  until (($(grep -c 'listening on' "$output") == count)); do
    if ! alive "$servers"; then
      wait "$servers" && return "$RUN_AGAIN" || return
    fi
    if ((SECONDS > deadline)); then return "$RUN_AGAIN"; fi
    sleep 0.2
  done

  local node port list=
  while read -r node port; do
    list+=,$(sinfo --noheader --Node --nodes="$node" --format=%o | sed -n 1p):$port
  done < <(awk -v count="$count" '
    $2 == "node" { node[$1 + 0] = $3 }
    $2 == "listening" { sub(/.*:/, "", $4); port[$1 + 0] = $4 }
    END { for (i = 0; i < count; i++) print node[i], port[i] }' "$output")
  export SHARDSTEP_SERVERS=${list#,}
  echo "$SHARDSTEP_SERVERS" >"$state/servers"
  say "job $SHARDSTEP_JOB has the servers $SHARDSTEP_SERVERS and the token file $state/token"
}

# Returns 0, or a worker's own error, or RUN_AGAIN if workers only lost a peer or were killed.
verdict() {
  local rank code finished=0 error=$RUN_AGAIN
  for ((rank = worker_count - 1; rank >= 0; rank--)); do
    code=$(cat "$state/exit-$rank" 2>/dev/null) || true
    case ${code:-lost} in
      0) finished=$((finished + 1)) ;;
      69 | 75 | 137 | 143 | lost) ;;
      *) error=$code ;;
    esac
  done
  if ((finished == worker_count)); then return 0; fi
  # A job whose workers may come and go is done when any of them is.
  if ((finished > 0)) && [[ -n ${SHARDSTEP_SLOTS:-} || ${SHARDSTEP_MODE:-} =~ ^(async|local)$ ]]; then
    return 0
  fi
  return "$error"
}

finish() {
  rm -rf "$state"
  exit "$1"
}

requeue() {
  # Slurm would bring back even a job that has just been cancelled.
  if [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%i/%T) != *"/RUNNING"* ]]; then
    finish "$RUN_AGAIN"
  fi
  say "requeueing: $1"
  rm -f "$state/token"
  echo "$failures" >"$state/failures"
  scontrol requeue "$SLURM_JOB_ID"
  exit "$RUN_AGAIN"
}

code=0
if [[ -z ${SHARDSTEP_SERVERS:-} ]]; then start_servers || code=$?; fi
if ((code == 0)); then
  srun --job-name=workers --ntasks="$worker_count" --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    --overlap --kill-on-bad-exit=0 --wait=0 --label \
    bash -c "$(declare -f worker_task); worker_task \"\$@\"" worker "$state" "$@" &
  workers=$!
  while alive "$workers" && [[ -z $warned$cancelled ]]; do sleep 1 || true; done
  verdict || code=$?
else
  say "the servers did not start"
fi

if [[ -n $warned ]]; then say "the time limit is near: saving the job"; fi
# Servers go first, since saving may need the workers' registered state. To a server INT is
# the same as TERM, which Slurm would log as an error.
stop_step servers "$servers" INT
stop_step workers "$workers" TERM

if [[ -n $cancelled ]] || ((code != RUN_AGAIN)); then finish "$code"; fi
if [[ -n $warned ]]; then
  failures=0
  requeue "the time limit is near"
fi
failures=$((failures + 1))
if ((failures > max_requeues)); then
  say "giving up: $failures runs in a row have failed, and SHARDSTEP_MAX_REQUEUES is $max_requeues"
  finish "$RUN_AGAIN"
fi
requeue "a process was lost ($failures of $max_requeues)"
