#!/usr/bin/env bash
# Builds one wheel for Python 3.10 and later, with its shared libraries. docs/reference/install.md
# says what is in it. It needs the system's packages from deploy/setup.sh, and neither torch nor .venv.
#
#     deploy/wheel.sh [--python PROGRAM] [--out FOLDER]
#
# CMAKE_ARGS is passed to CMake.
set -euo pipefail

python=${PYTHON:-python3}
out=$(dirname "$0")/../dist
while (($# > 0)); do
  case $1 in
    --python) python=${2:?--python needs a program} ;;
    --out) out=${2:?--out needs a folder} ;;
    *)
      echo "usage: $0 [--python PROGRAM] [--out FOLDER]" >&2
      exit 64
      ;;
  esac
  shift 2
done
python=$("$python" -c 'import sys; print(sys.executable)')
out=$(realpath -m "$out")
cd "$(dirname "$0")/.."

# The same path every time, so that ccache knows the files again.
build=$PWD/build-wheel
rm -rf "$build"
trap 'rm -rf "$build"' EXIT
"$python" -m venv "$build/tools"
export PATH=$build/tools/bin:$PATH
pip install -q --no-compile -r deploy/requirements-wheel.txt

# From `deploy/setup.sh cuda`, if that was run.
for nvcc in "$PWD"/.venv/lib/*/site-packages/nvidia/cu*/bin/nvcc; do
  if [[ -x $nvcc ]]; then export CUDACXX=${CUDACXX:-$nvcc}; fi
done
echo "wheel: compiling, which takes some minutes"
SKBUILD_BUILD_DIR=$build pip wheel -q --no-build-isolation --no-deps --wheel-dir "$build/bare" .
nvcc=
if [[ -e $build/worker/cuda/libshardstep_cuda.a ]]; then
  nvcc=$(sed -n 's|^set(CMAKE_CUDA_COMPILER "\(.*\)")|\1|p' "$build"/CMakeFiles/*/CMakeCUDACompiler.cmake)
else
  echo "wheel: warning: this build has no CUDA, so the wheel trains on CPUs only" >&2
fi

if ! auditwheel repair --wheel-dir "$build/repaired" "$build"/bare/*.whl 2>"$build/repair.log"; then
  cat "$build/repair.log" >&2
  exit 70
fi

wheel unpack --dest "$build/unpacked" "$build"/repaired/*.whl >/dev/null
root=$(echo "$build"/unpacked/*)
# auditwheel has put a hash into each name. What is left is the name of the system's file.
mapfile -t libraries < <(printf '%s\n' "$root"/shardstep.libs/* | sed -E 's/-[0-9a-f]{8}(\.[^/]*)$/\1/')
deploy/licences.sh "$(echo "$root"/*.dist-info)/licenses" python "$nvcc" "${libraries[@]}"

rm "$build"/repaired/*.whl
wheel pack --dest-dir "$build/repaired" "$root" >/dev/null
name=$(basename "$build"/repaired/*.whl)
# auditwheel has checked the system's libraries. This checks that Python's are of the stable ABI.
abi3audit --strict "$build/repaired/$name"
install -D -m 644 "$build/repaired/$name" "$out/$name"
echo "wheel: wrote $out/$name, $(du -h "$out/$name" | cut -f1)"
