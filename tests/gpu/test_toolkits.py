"""How the build finds a CUDA compiler, and what it does with an old one."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.processes import ROOT, clean_environment

CACHE = (ROOT / "build" / "CMakeCache.txt").read_text()
NVCC = re.search(r"^CMAKE_CUDA_COMPILER:\w+=(/.*)", CACHE, re.MULTILINE)
PROJECT = f"""
cmake_minimum_required(VERSION 3.22)
project(probe LANGUAGES NONE)
set(SHARDSTEP_CUDA AUTO)
include("{ROOT}/cmake/EnableCuda.cmake")
message(STATUS "CUDA: [${{CMAKE_CUDA_COMPILER_LOADED}}] for [${{CMAKE_CUDA_ARCHITECTURES}}]")
"""


def configure(folder, *flags, **variables):
    (folder / "CMakeLists.txt").write_text(PROJECT)
    command = (shutil.which("cmake"), "-S", folder, "-B", folder / "build", "-G", "Ninja", *flags)
    unset = dict.fromkeys(["CUDAARCHS", "CUDACXX", "CUDA_PATH"])
    environment = clean_environment(**unset | variables)
    output = subprocess.check_output(command, env=environment, stderr=subprocess.STDOUT, text=True)
    return " ".join(output.split())


def test_an_old_compiler_is_named_and_left_out(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.5, V11.5.119'\n")
    nvcc.chmod(0o755)
    output = configure(tmp_path, f"-DCMAKE_CUDA_COMPILER={nvcc}")
    assert f"{nvcc} is CUDA 11.5, and Shardstep needs 12.0" in output
    assert "CUDA: [] for []" in output
    assert str(nvcc) not in (tmp_path / "build" / "CMakeCache.txt").read_text()


@pytest.mark.skipif(not NVCC, reason="this build has no CUDA")
def test_a_compiler_that_comes_later_is_found_and_builds_for_cudaarchs(tmp_path):
    assert "CUDA: [] for []" in configure(tmp_path, CUDACXX=tmp_path / "missing")
    path = os.pathsep.join([str(Path(NVCC[1]).parent), os.environ["PATH"]])
    assert "CUDA: [1] for [86;89]" in configure(tmp_path, PATH=path, CUDAARCHS="86;89")
