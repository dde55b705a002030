#!/usr/bin/env bash
# Writes into FOLDER the licences of what a wheel or a bundle carries: the code that is compiled in,
# and the given shared libraries, which count by their file names. PYTHON has the nanobind of the
# build, and NVCC is its CUDA compiler or empty.
#
#     deploy/licences.sh FOLDER PYTHON NVCC LIBRARY...
set -euo pipefail

if (($# < 3)); then
  echo "usage: $0 FOLDER PYTHON NVCC LIBRARY..." >&2
  exit 64
fi
readonly folder=$1 python=$2 nvcc=$3
shift 3
mkdir -p "$folder"

missing() { echo "licences: warning: found none for $1. Add it before you pass this on." >&2; }

# Of the Debian package that has a file whose path ends in /$1.
copy_debian_licence() {
  local owner
  if ! owner=$(dpkg -S "*/$1" 2>/dev/null | sed -n '1s/[:,].*//p') ||
    ! cp "/usr/share/doc/$owner/copyright" "$folder/$owner"; then
    missing "$1"
  fi
}

for file in include/{zmq.hpp,boost/beast.hpp,CLI/CLI.hpp,flatbuffers/flatbuffers.h} \
  include/{nlohmann/json.hpp,toml++/toml.h} \
  "${@##*/}"; do
  copy_debian_licence "$file"
done
# Debian's files refer to these for the full texts.
if [[ -d /usr/share/common-licenses ]]; then cp -rL /usr/share/common-licenses "$folder/"; fi

"$python" - >"$folder/nanobind" <<'PYTHON'
from importlib.metadata import files

for file in files("nanobind"):
    if file.name == "LICENSE":
        print(file.read_text())
    elif file.name == "robin_map.h":
        print("robin-map, which nanobind includes:", file.read_text().partition("*/")[0] + "*/")
PYTHON

if [[ $nvcc ]]; then
  # NVIDIA's installer puts it in the toolkit's folder, and pip beside the folder nvidia.
  toolkit=$(dirname "$(readlink -f "$nvcc")")/..
  for file in "$toolkit"/EULA.txt "$toolkit"/{dist-info,../..}/nvidia_cuda_runtime-*/licenses/*; do
    if [[ -f $file ]]; then cp "$file" "$folder/cuda-runtime"; fi
  done
  if [[ ! -e $folder/cuda-runtime ]]; then missing "the CUDA runtime"; fi
fi
