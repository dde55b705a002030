# Each target installs what it needs first. docs/development.md has the details.

SHELL := bash
.SHELLFLAGS := -o pipefail -c

CMAKE_FLAGS ?=
BUNDLE_PYTHON ?= 3.12
PYTHON_BIN := $(CURDIR)/.venv/bin/python
# A file that includes LibTorch takes up to 2 GB to compile.
JOBS ?= $(shell awk -v cores="$$(nproc)" '/MemAvailable/ { n = int($$2 / 2e6); print (n < 1 ? 1 : n < cores ? n : cores) }' /proc/meminfo)

# Huge pages make a compiler faster, and ccache need not run the preprocessor a second time.
BUILD = GLIBC_TUNABLES=glibc.malloc.hugetlb=1 CCACHE_DEPEND=1 cmake --build build --parallel $(JOBS)

# From `deploy/setup.sh cuda`, if that was run.
VENV_NVCC = $(abspath $(wildcard .venv/lib/*/site-packages/nvidia/cu*/bin/nvcc))

define compile
	@cmake -S . -B build -G Ninja -DPython_EXECUTABLE="$(PYTHON_BIN)" -DSHARDSTEP_TORCH=ON \
	  -DSHARDSTEP_PYTHON=ON -DSHARDSTEP_TESTS=$(1) $(VENV_NVCC:%=-DCMAKE_CUDA_COMPILER=%) \
	  $(if $(CUDAARCHS),-DCMAKE_CUDA_ARCHITECTURES="$(CUDAARCHS)") \
	  $(CMAKE_FLAGS) $(2) --log-level=WARNING >/dev/null
	@$(BUILD)
endef

.PHONY: build demo chaos test test-deploy fuzz wheel bench gpu-check bundle docs lint format clean \
  build-tests build-without-torch
.NOTPARALLEL:

build:
	@deploy/setup.sh build
	$(call compile,OFF)

# For .ci/run, which turns CUDA on again.
build-without-torch:
	$(call compile,OFF,-DSHARDSTEP_TORCH=OFF -DSHARDSTEP_PYTHON=OFF -DSHARDSTEP_CUDA=OFF --no-warn-unused-cli)

demo: build
	@deploy/setup.sh demo
	@deploy/demo.sh

chaos: build
	@deploy/setup.sh demo
	@.venv/bin/python deploy/chaos.py

build-tests:
	@deploy/setup.sh test
	$(call compile,ON)

test: build-tests
	ctest --test-dir build --output-on-failure --no-tests=error --parallel $(JOBS) | tail -n 40
	.venv/bin/python -m pytest -q --numprocesses $(if $(filter 1,$(JOBS)),0,2) --dist loadfile

test-deploy: build-tests
	@deploy/setup-deploy-tests.sh
	.venv/bin/python -m pytest -q -m slow

fuzz:
	@deploy/setup.sh fuzz
	tests/fuzz/run.sh

wheel:
	@deploy/setup.sh wheel
	deploy/wheel.sh

bench: build-tests
	@$(BUILD) --target benchmarks
	.venv/bin/python -m tests.bench $(BENCH)

gpu-check: build-tests
	.venv/bin/python -m tests.gpu

bundle: build-tests
	deploy/bundle.sh --python "$(BUNDLE_PYTHON)"

docs:
	@deploy/setup.sh docs
	.venv/bin/mkdocs build --strict --site-dir build/site

lint: build-tests
	@deploy/setup.sh lint
	.ci/lint

format:
	@deploy/setup.sh lint
	git ls-files -z '*.cc' '*.cu' '*.h' | xargs -0 clang-format -i
	.venv/bin/ruff format -q

clean:
	rm -rf build
