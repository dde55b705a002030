#!/usr/bin/env bash
# Installs what `make test-deploy` needs beyond `deploy/setup.sh test`, and does nothing the second
# time. Debian's packages come through apt, with sudo unless run as root, and start no service.
# Programs that Debian lacks go into build/deploy-tools, from conda-forge.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly TOOLS=build/deploy-tools
readonly PACKAGES=(
  chromium chromium-driver curl git iproute2 munge nftables openssl prometheus slurm-wlm systemd
)
readonly CONDA_PACKAGES=(docker-compose etcd kubernetes-client=1.34 kubernetes-server=1.34)

# Installs packages with the services that they bring left off, now and after a reboot.
install_without_services() {
  local policy=/usr/sbin/policy-rc.d unit new_units=()
  for unit in munge prometheus slurmctld slurmd; do
    if [[ ! -e /lib/systemd/system/$unit.service ]]; then new_units+=("$unit.service"); fi
  done
  if [[ -e $policy ]]; then
    mv "$policy" "$policy.before-shardstep"
    # shellcheck disable=SC2064  # The variable is gone by then.
    trap "mv $policy.before-shardstep $policy" EXIT
  else
    # shellcheck disable=SC2064
    trap "rm $policy" EXIT
  fi
  printf '#!/bin/sh\nexit 101\n' >"$policy"
  chmod +x "$policy"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
  if ((${#new_units[@]} > 0)); then systemctl --quiet disable "${new_units[@]}"; fi
}

install_system_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "setup: this is not Debian or Ubuntu. Install the equivalents of: ${PACKAGES[*]}" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "${PACKAGES[@]}"; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  if ((${#missing[@]} == 0)); then return; fi
  echo "setup: installing ${missing[*]}"
  if ((EUID != 0)); then as_root=(sudo); fi
  "${as_root[@]}" bash -ec "$(declare -f install_without_services); install_without_services ${missing[*]}"
}

install_conda_packages() {
  local program missing=()
  for program in docker-compose etcd kube-apiserver kube-controller-manager kubectl; do
    if ! PATH=$TOOLS/bin:$PATH command -v "$program" >/dev/null; then missing+=("$program"); fi
  done
  if ((${#missing[@]} == 0)); then return; fi
  if ! command -v micromamba >/dev/null; then
    echo "setup: missing ${missing[*]}. Install micromamba and run this again, or put them on PATH." \
      "They are in conda-forge's ${CONDA_PACKAGES[*]}." >&2
    exit 69
  fi
  echo "setup: installing ${CONDA_PACKAGES[*]} into $TOOLS"
  micromamba create -q -y -p "$PWD/$TOOLS" --override-channels -c conda-forge "${CONDA_PACKAGES[@]}"
}

install_system_packages
install_conda_packages
