#!/usr/bin/env bash
# Installs what is missing on Debian or Ubuntu, and does nothing the second time.
#
#     deploy/setup.sh system|build|demo|test|lint|docs|cuda|wheel|fuzz
#
# System packages come from apt, through sudo unless run as root. Python packages go into .venv.
# PYTHON names the interpreter to base that on; if it already imports torch, that torch is used.
# `system` installs only the system packages of a build.
# `docs` installs only what builds the documentation: no compiler and no torch.
# `cuda` adds a CUDA compiler to .venv if PATH has none that works. The other purposes do without.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly TORCH_VERSION=2.13.0
readonly purpose=${1:-build}
readonly python=${PYTHON:-python3}

packages=(
  build-essential ccache cmake ninja-build pkg-config python3-dev python3-venv
  cppzmq-dev flatbuffers-compiler libboost-dev libcli11-dev libflatbuffers-dev libfmt-dev libhwy-dev
  librocksdb-dev libspdlog-dev libtomlplusplus-dev libxxhash-dev libzmq3-dev nlohmann-json3-dev
  zlib1g-dev
)
requirements=(deploy/requirements.txt)
case $purpose in
  system | build | wheel) ;;
  fuzz) packages+=(clang libclang-rt-dev) ;;
  cuda)
    # It fails with no nvcc, with one before 12.0, and with one that refuses this host's g++.
    if ! nvcc -arch=sm_90a -x cu -E /dev/null &>/dev/null; then
      requirements+=(deploy/requirements-cuda.txt)
    fi
    ;;
  docs)
    packages=(python3-venv)
    requirements=(deploy/requirements-docs.txt)
    ;;
  demo) packages+=(dataset-fashion-mnist) ;;
  test | lint)
    packages+=(dataset-fashion-mnist git iproute2 libgmock-dev libgtest-dev patchelf)
    requirements+=(deploy/requirements-test.txt)
    if [[ $purpose == lint ]]; then
      packages+=(clang-format shellcheck)
      requirements+=(deploy/requirements-docs.txt)
      # Ubuntu 24.04 has only older and slower versions.
      if grep -qsx ID=debian /etc/os-release; then packages+=(clang-tidy-22); else packages+=(clang-tidy); fi
    fi
    ;;
  *)
    echo "usage: $0 system|build|demo|test|lint|docs|cuda|wheel|fuzz" >&2
    exit 64
    ;;
esac

install_system_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "setup: this is not Debian or Ubuntu. Install the equivalents of: ${packages[*]}" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "${packages[@]}"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  if ((${#missing[@]} == 0)); then return; fi
  echo "setup: installing ${missing[*]}"
  if ((EUID != 0)); then as_root=(sudo); fi
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# The folder that an interpreter would import torch from. Fails if there is none.
torch_folder() {
  "$1" -c 'import importlib.util as u, os; print(os.path.dirname(os.path.dirname(u.find_spec("torch").origin)))' 2>/dev/null
}

# Makes torch, and the package that the build makes, importable in .venv.
install_torch() {
  local site own
  site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  echo "$PWD/build/python" >"$site/shardstep-build.pth"

  if [[ ! -e .venv/has-torch ]]; then
    if own=$(torch_folder "$python") && "$python" -c 'import torch' 2>/dev/null; then
      echo "setup: using the torch in $own"
      echo "$own" >"$site/own-torch.pth"
    else
      echo "setup: installing torch $TORCH_VERSION into .venv, which is a download of some GB"
      .venv/bin/pip install -q "torch==$TORCH_VERSION"
    fi
    touch .venv/has-torch
  fi
}

install_python_packages() {
  if [[ ! -x .venv/bin/pip ]]; then "$python" -m venv .venv; fi
  local torch="" file stamp
  if [[ $purpose != docs ]]; then
    install_torch
    # Or the newest torchvision, which timm needs, would bring another torch.
    torch=$(.venv/bin/python -c 'import importlib.metadata as m; print("torch==" + m.version("torch"))')
  fi
  for file in "${requirements[@]}"; do
    stamp=.venv/installed-${file##*/}
    if cmp -s "$file" "$stamp"; then continue; fi
    echo "setup: installing $file into .venv"
    .venv/bin/pip install -q -r "$file" ${torch:+"$torch"}
    cp "$file" "$stamp"
  done
}

install_system_packages
if [[ ! $purpose =~ ^(system|wheel|fuzz)$ ]]; then install_python_packages; fi
