#!/usr/bin/env bash
# Builds the offline bundle for GPU nodes. docs/reference/gpu.md says what is in it. Run `make bundle`, which
# first builds what this script packs.
#
#     deploy/bundle.sh [--python VERSION|PROGRAM] [--out FILE]
set -euo pipefail
cd "$(dirname "$0")/.."

python=3.12
out=
while (($# > 0)); do
  case $1 in
    --python) python=${2:?--python needs a version or a program} ;;
    --out) out=${2:?--out needs a file} ;;
    *)
      echo "usage: $0 [--python VERSION|PROGRAM] [--out FILE]" >&2
      exit 64
      ;;
  esac
  shift 2
done

if [[ $python == 3.* ]]; then
  wanted=$python
  python=$(PYENV_VERSION=$wanted "python$wanted" -c 'import sys; print(sys.executable)' 2>/dev/null) || {
    echo "bundle: there is no python$wanted on PATH, and the module needs its headers. Install it," \
      "or name an interpreter of that version: make bundle BUNDLE_PYTHON=/path/to/python" >&2
    exit 69
  }
fi
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
name=shardstep-py$version-$(uname -m)
out=${out:-dist/$name.tar.gz}
nvcc=$(sed -n 's|^CMAKE_CUDA_COMPILER:[A-Z]*=/|/|p' build/CMakeCache.txt)

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
root=$scratch/$name
mkdir -p "$root"/{bin,lib,python,sdk/lib,sdk/include} "$(dirname "$out")"

# The Python package, for the chosen interpreter.
package=build/python/shardstep
if [[ $version != "$(.venv/bin/python -c 'import sys; print("%d.%d" % sys.version_info[:2])')" ]]; then
  cmake -S . -B "build/python-$version" -G Ninja -DPython_EXECUTABLE="$python" \
    -Dnanobind_DIR="$(.venv/bin/python -m nanobind --cmake_dir)" -DCMAKE_CUDA_COMPILER="$nvcc" \
    -DSHARDSTEP_CUDA="${nvcc:+ON}" -DSHARDSTEP_TORCH=OFF -DSHARDSTEP_PYTHON=ON --log-level=WARNING >/dev/null
  cmake --build "build/python-$version" --target _core --parallel "$(nproc)"
  package=build/python-$version/python/shardstep
fi
cp -rL "$package" "$root/python/"

cp build/bin/{shardstep,shardstep-server,shardstep-ckpt,device-tests,bench-copy} "$root/bin/"
cp deploy/bundle/{gpu-check,build-worker} "$root/"
cp docs/reference/gpu.md "$root/README.md"
cp --parents tests/{fork_server,processes,ranks}.py tests/{backend,bench,gpu,parity}/*.py examples/*.py "$root/"
find "$root" \( -name __pycache__ -o -name 'test_*.py' \) -prune -exec rm -r {} +

# For build-worker: what does not depend on torch is compiled, and the rest is source.
find common storage worker/core worker/torch \( -name '*.h' -o -path 'worker/torch/*.cc' \) \
  ! -name idx.cc ! -name reporter.cc ! -name main.cc -exec cp --parents -t "$root/sdk" {} +
cp -r build/generated/{common,worker} "$root/sdk/include/"
cp -r "$(pkg-config --variable=includedir flatbuffers)/flatbuffers" "$root/sdk/include/"
cp -r /usr/include/nlohmann "$root/sdk/include/"
cp build/{common,worker/core,worker/cuda}/*.a build/storage/libshardstep_storage.a build/worker/torch/*trainer*.a "$root/sdk/lib/"
if [[ $nvcc ]]; then
  rm "$root/sdk/lib/libshardstep_no_cuda.a"
  find -L "$(dirname "$(readlink -f "$nvcc")")"/../lib* -maxdepth 1 -name libcudart_static.a -exec cp {} "$root/sdk/lib/" \;
else
  echo "bundle: warning: this build has no CUDA, so the bundle trains on CPUs only" >&2
fi

# Every shared library but glibc and the C++ runtime, which torch needs from the node anyway.
{
  ldd "$root"/bin/* "$root"/python/shardstep/*.so
  ldd build/bin/shardstep-worker | grep 'libz\.so'
} | awk '$2 == "=>" { print $3 }' | sort -u |
  grep -vE '/(libc|libm|libdl|librt|libpthread|libresolv|libstdc\+\+|libgcc_s)\.so' |
  xargs cp -L -t "$root/lib"
deploy/licences.sh "$root/licences" .venv/bin/python "$nvcc" "$root"/lib/*
strip --strip-unneeded "$root"/bin/*
patchelf --set-rpath "\$ORIGIN" "$root"/lib/*
patchelf --set-rpath "\$ORIGIN/../lib" "$root"/bin/*
patchelf --set-rpath "\$ORIGIN/../../lib" "$root"/python/shardstep/*.so

tar -czf "$out" -C "$scratch" "$name"
echo "bundle: wrote $out, $(du -h "$out" | cut -f1)"
