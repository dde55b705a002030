#!/usr/bin/env bash
# Trains the CNN on Fashion-MNIST with 2 servers and 2 workers, checks that the workers agree,
# and shows the checkpoint. Further arguments go to shardstep-worker.
set -euo pipefail
cd "$(dirname "$0")/.."

log=$(mktemp)
trap 'rm -f "$log"' EXIT
data=build/demo
rm -rf "$data"

build/bin/shardstep run --servers 2 --workers 2 --data-dir "$data" --job demo -- \
  build/bin/shardstep-worker --model cnn --data /usr/share/datasets/fashion-mnist \
  --epochs 3 --lr 3e-3 --schedule cosine --warmup 50 "$@" | tee "$log"

echo
sed -n 's/^\[worker 0\] \(test accuracy: .*\)/\1/p' "$log"
digests=$(sed -n 's/^\[worker [0-9]*\] \(.* weight digest: .*\)/\1/p' "$log" | sort)
echo "$digests"
if [[ $(cut -d: -f2 <<<"$digests" | uniq -c) != *" 2 "* ]]; then
  echo "demo: the two workers did not end with the same weights" >&2
  exit 1
fi

echo
build/bin/shardstep-ckpt list "$data"
echo
build/bin/shardstep-ckpt show "$data" --job demo
