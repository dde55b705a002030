name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      image: debian:12
      # Some tests make network namespaces, and all expect orphans to be reaped.
      options: --privileged --init --shm-size 2g
    steps:
      - name: Install git, without which the checkout is no repository
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates git
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: actions/checkout@v4
      - run: .ci/run

  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # The wheel needs a glibc as new as the one that it is built on.
    container: debian:12
    steps:
      - run: apt-get update -qq && apt-get install -y -qq --no-install-recommends ca-certificates make
      - uses: actions/checkout@v4
      - name: Install a CUDA compiler, and no torch
        run: |
          deploy/setup.sh wheel
          python3 -m venv .venv
          .venv/bin/pip install -r deploy/requirements-cuda.txt
      - run: make wheel
        env:
          CMAKE_ARGS: -DSHARDSTEP_CUDA=ON
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error

  try-wheel:
    needs: wheel
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      matrix:
        python: ["3.10", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          sparse-checkout: examples
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: wheel
      - run: pip install numpy ./*.whl
      - run: shardstep doctor
      - run: shardstep run --workers 2 -- python examples/with_ddp.py
