"""What a host with no GPU can show about the CUDA path."""

import re
import struct
import subprocess
import sys
import tarfile

import pytest
import torch

from tests.processes import BIN, ROOT

CACHE = (ROOT / "build" / "CMakeCache.txt").read_text()
NVCC = re.search(r"^CMAKE_CUDA_COMPILER:\w+=(/.*)", CACHE, re.MULTILINE)
with_cuda = pytest.mark.skipif(not NVCC, reason="this build has no CUDA")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this host has a GPU")


def train(host, images, *flags, folder=BIN):
    launcher = (folder / "shardstep", "run", "--workers", 2, "--", folder / "shardstep-worker")
    return host.start(*launcher, "--model", "cnn", "--data", images, "--batch-size", 16, *flags)


@with_cuda
@pytest.mark.skipif("CMAKE_CUDA_ARCHITECTURES:" in CACHE, reason="this build chose its own GPUs")
def test_the_worker_has_machine_code_and_ptx_for_the_gpus_that_the_toolkit_knows():
    """Reads the fat binary's table, since not every toolkit has cuobjdump."""
    known = subprocess.check_output([NVCC[1], "--list-gpu-code"], text=True).split()
    architectures = [75, 80, 90] + [70] * ("sm_70" in known)
    program = (BIN / "shardstep-worker").read_bytes()
    found = set()
    for header in re.finditer(re.escape(struct.pack("<IHH", 0xBA55ED50, 1, 16)), program):
        entry = header.start() + 16
        end = entry + struct.unpack_from("<Q", program, header.end())[0]
        while entry < end:
            kind, header_bytes, size, architecture = struct.unpack_from(
                "<H2xIQ12xI", program, entry
            )
            found.add(({1: "ptx", 2: "cubin"}[kind], architecture))
            entry += header_bytes + size
    assert found == {(kind, number) for kind in ("ptx", "cubin") for number in architectures}


@without_gpu
@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_asking_for_cuda_where_there_is_none_says_why(host, images, device):
    phrases = ["built without CUDA"]
    if NVCC:
        back_end = "loaded" if torch.version.cuda else "not in this program"
        phrases = [f"LibTorch's CUDA back end is {back_end}"]
    train(host, images, "--device", device).fails(69, f"cannot use --device {device}", *phrases)


def test_an_unknown_device_is_named(host, images):
    train(host, images, "--device", "gpu").fails(64, '"gpu" is not auto, cpu, cuda or cuda:N')


def test_autocast_changes_the_bits_and_still_learns(host, images):
    outputs = [
        train(host, images, "--epochs", 3, *flag).succeeds() for flag in ([], ["--autocast"])
    ]
    assert len({re.search(r"digest: (\w+)", output)[1] for output in outputs}) == 2
    assert float(re.search(r"test accuracy: (\S+)", outputs[1])[1]) > 0.95


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    archive = folder / "bundle.tar.gz"
    command = [ROOT / "deploy" / "bundle.sh", "--python", sys.executable, "--out", archive]
    subprocess.run(command, check=True)
    assert archive.stat().st_size < 50 * 2**20
    with tarfile.open(archive) as contents:
        (top,) = {name.split("/")[0] for name in contents.getnames()}
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    return folder / top


@pytest.mark.timeout(1200)
def test_the_bundle_takes_only_glibc_and_the_cpp_runtime_from_the_host(bundle):
    files = [*bundle.glob("bin/*"), *bundle.glob("python/shardstep/*.so")]
    listing = subprocess.check_output(["ldd", *files], text=True)
    outside = {
        name for name, path in re.findall(r"(\S+) => (\S+)", listing) if str(bundle) not in path
    }
    assert "libzmq" in listing
    assert {name.split(".so")[0] for name in outside} <= {
        "libc",
        "libm",
        "libpthread",
        "libresolv",
        "libdl",
        "librt",
        "libstdc++",
        "libgcc_s",
    }


@pytest.mark.slow
@without_gpu
@pytest.mark.timeout(1200)
def test_the_bundle_runs_gpu_check_and_calls_the_gpu_cases_skipped(host, bundle):
    output = host.start(bundle / "gpu-check", PYTHON=sys.executable, PYTHONPATH=None).succeeds(600)
    assert f"shardstep from {bundle}" in output
    assert "SKIPPED  kernels against the host's results (torch sees no GPU)" in output
    assert output.endswith("4 passed, 0 failed, 9 skipped\n")


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_bundle_builds_a_worker_that_trains(host, bundle, images):
    host.start(bundle / "build-worker", PYTHON=sys.executable).succeeds(1000)
    assert "weight digest" in train(host, images, folder=bundle / "bin").succeeds()
