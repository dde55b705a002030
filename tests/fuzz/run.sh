#!/usr/bin/env bash
# Builds the fuzz targets with libFuzzer, ASan and UBSan, and runs them one after another.
#
#     tests/fuzz/run.sh [SECONDS [wire|files|node...]]
#
# Each runs for 600 s unless told, and goes on from its corpus in build-fuzz. With 0 s it only builds.
set -euo pipefail
cd "$(dirname "$0")/../.."

readonly seconds=${1:-600}
if [[ ! $seconds =~ ^[0-9]+$ ]]; then
  echo "usage: $0 [SECONDS [wire|files|node...]]" >&2
  exit 64
fi
targets=("${@:2}")
if ((${#targets[@]} == 0)); then targets=(wire files node); fi

readonly checks="-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
cmake -S . -B build-fuzz -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++ \
  -DCMAKE_BUILD_TYPE=Fuzz -DCMAKE_CXX_FLAGS="-O1 -gline-tables-only -D_GLIBCXX_ASSERTIONS $checks" \
  -DSHARDSTEP_TESTS=ON -DSHARDSTEP_LIBFUZZER=ON \
  -DSHARDSTEP_TORCH=OFF -DSHARDSTEP_PYTHON=OFF -DSHARDSTEP_CUDA=OFF >/dev/null
cmake --build build-fuzz --target fuzz --parallel "${JOBS:-$(nproc)}"
if ((seconds == 0)); then exit; fi

# Recording where each block came from would take most of the time.
export ASAN_OPTIONS=${ASAN_OPTIONS:-malloc_context_size=2}
export UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1}
for target in "${targets[@]}"; do
  corpus=build-fuzz/corpus/$target
  log=build-fuzz/$target.log
  mkdir -p "$corpus"
  echo "$target: fuzzing for $seconds s, with the log in $log"
  if ! build-fuzz/bin/fuzz --target="$target" --seeds="$corpus" "$corpus" -max_len=8192 \
    -max_total_time="$seconds" -timeout=30 -malloc_limit_mb=512 \
    -artifact_prefix="build-fuzz/$target-" 2>"$log"; then
    grep -v '^#[0-9]' "$log" | tail -n 80 >&2
    echo "$target: found a fault. Repeat it with: build-fuzz/bin/fuzz --target=$target FILE" >&2
    exit 1
  fi
  echo "$target: nothing found. $(grep DONE "$log")"
done
