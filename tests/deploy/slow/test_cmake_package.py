"""What `cmake --install` leaves, and a project of someone else's that uses it."""

import re
import subprocess

import pytest

from tests.processes import BIN, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

VERSION = re.search(r"project\(shardstep VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
PROJECT = re.search(
    r"```cmake\n(.*?)```", (ROOT / "docs" / "reference" / "install.md").read_text(), re.S
)[1]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved after the install, so that any path to the first place leads nowhere."""
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run(["cmake", "--install", BIN.parent, "--prefix", folder / "first"], check=True)
    return (folder / "first").rename(folder / "moved")


def configure(host, folder, prefix, *flags, project=PROJECT):
    """A project of the C++ example and every installed header."""
    headers = sorted(path.name for path in prefix.glob("include/shardstep/*"))
    includes = "".join(f"#include <shardstep/{name}>\n" for name in headers)
    (folder / "train.cc").write_text(includes + (ROOT / "examples" / "regression.cc").read_text())
    (folder / "CMakeLists.txt").write_text(project)
    places = ("-S", folder, "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    return host.start("cmake", *places, *flags)


def train(host, prefix, *command):
    launcher = (prefix / "bin" / "shardstep", "run", "--servers", 1, "--workers", 2, "--")
    output = host.start(*launcher, *command, LD_LIBRARY_PATH=None).succeeds(600)
    first, second = re.findall(r"weight digest: (\w+)", output)
    assert first == second
    return output


def test_a_separate_project_builds_and_trains(host, prefix, tmp_path):
    configure(host, tmp_path, prefix).succeeds()
    commands = host.start("cmake", "--build", tmp_path / "build", "--verbose").succeeds(1000)
    assert f"{prefix}/include" in commands
    assert not re.search("zmq|flatbuffers|libfmt", commands)
    output = train(host, prefix, tmp_path / "build" / "train")
    assert float(re.findall(r"loss (\d[\d.]*)", output)[-1]) < 0.02


def test_the_installed_worker_trains(host, prefix, images):
    train(host, prefix, "shardstep-worker", "--model", "mlp", "--data", images, "--epochs", 1)


def test_each_program_tells_its_version(host, prefix):
    programs = {"shardstep", "shardstep-server", "shardstep-ckpt", "shardstep-worker"}
    assert {path.name for path in prefix.glob("bin/*")} == programs
    for name in programs:
        assert host.start(prefix / "bin" / name, "--version").succeeds() == f"{name} {VERSION}\n"


def test_the_headers_are_the_public_ones(prefix):
    installed = {path.relative_to(prefix / "include") for path in prefix.rglob("*.h")}
    public = [*ROOT.glob("common/include/*/*.h"), *ROOT.glob("worker/*/include/*/*.h")]
    assert installed == {path.relative_to(path.parent.parent) for path in public}


def test_the_library_lacks_no_symbol(prefix):
    (library,) = prefix.glob("lib*/libshardstep.so")
    listing = subprocess.check_output(["ldd", "-r", library], stderr=subprocess.STDOUT, text=True)
    assert "libtorch_cpu" in listing
    assert not re.search("not found|undefined symbol", listing)


def test_another_version_is_refused(host, prefix, tmp_path):
    project = re.sub(r"shardstep [\d.]+", "shardstep 0.0", PROJECT)
    configure(host, tmp_path, prefix, project=project).fails(1, f"version: {VERSION}")


def test_another_libtorch_is_refused(host, prefix, tmp_path):
    torch = tmp_path / "torch"
    headers = torch / "include/torch/csrc/api/include/torch"
    headers.mkdir(parents=True)
    (torch / "lib").mkdir()
    for path in (headers / "torch.h", torch / "lib/libtorch_cpu.so", torch / "lib/libc10.so"):
        path.touch()
    numbers = {"MAJOR": 1, "MINOR": 2, "PATCH": 3}
    lines = [f"#define TORCH_VERSION_{part} {number}\n" for part, number in numbers.items()]
    (headers / "version.h").write_text("".join(lines))
    cmake = configure(host, tmp_path, prefix, f"-DLibTorch_ROOT={torch}")
    assert cmake.wait() == 1
    assert "is 1.2.3. LibTorch has no stable ABI" in " ".join(cmake.output.split())
