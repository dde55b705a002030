"""What pip installs, from the wheel and from a git URL, in environments outside the checkout."""

import gzip
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.docs.pages import missing_lines, python_blocks, usage_of
from tests.processes import ROOT, Process

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

PROGRAMS = ("shardstep", "shardstep-server", "shardstep-ckpt")
VERSION = re.search(r"project\(shardstep VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
OLDEST_TORCH = re.search(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
TESTED_TORCH = re.search(r"TORCH_VERSION=(\S+)", (ROOT / "deploy" / "setup.sh").read_text())[1]
MANYLINUX = re.compile(r"ld-linux.*|lib(c|m|dl|rt|pthread|resolv|z|stdc\+\+|gcc_s)\.so.*")
"""Those that Shardstep may take from the host. The manylinux standard promises them all."""
LONG = 3000
FOR_TRAINER = re.findall(
    r"^(?:accelerate|transformers)==.*",
    (ROOT / "deploy" / "requirements-test.txt").read_text(),
    re.M,
)


class Environment:
    """A new virtual environment, whose commands see nothing of the checkout."""

    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        subprocess.run([python, "-m", "venv", folder], check=True)
        (self.site,) = folder.glob("lib/*/site-packages")
        self.variables = {
            "PATH": f"{folder}/bin:/usr/bin:/bin",
            "PYTHONPATH": None,
            "LD_LIBRARY_PATH": None,
        }

    def start(self, host, *command):
        return host.start("env", "--chdir", self.folder, *command, **self.variables)

    def pip_install(self, *arguments, **variables):
        """With the caller's PATH, which has the compilers."""
        command = (self.folder / "bin" / "pip", "install", "--no-compile", *arguments)
        return Process(*command, PYTHONPATH=None, **variables)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = (ROOT / "deploy" / "wheel.sh", "--python", sys.executable, "--out", folder)
    Process(*command, PYTHONPATH=None, CCACHE_BASEDIR=ROOT).succeeds(LONG)
    (wheel,) = folder.glob(f"shardstep-{VERSION}-cp310-abi3-manylinux*.whl")
    return wheel


@pytest.fixture(scope="module")
def without_torch(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("without-torch"))
    environment.pip_install("--no-deps", wheel).succeeds()
    return environment


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path / "environment")
    shutil.rmtree(tmp_path / "environment")  # torch is some GB.


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    git = ("git", "--git-dir", folder, "--work-tree", ROOT)
    subprocess.run(["git", "init", "-q", "--bare", folder], check=True)
    subprocess.run([*git, "add", "--all"], check=True)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    subprocess.run([*git, *author, "commit", "-q", "--no-gpg-sign", "-m", "Test"], check=True)
    return f"git+file://{folder}"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The example's command, on the first 4096 images of each split."""
    folder = tmp_path_factory.mktemp("example")
    for path in Path("/usr/share/datasets/fashion-mnist").glob("*.gz"):
        size = 16 + 4096 * 28 * 28 if "images" in path.name else 8 + 4096
        with gzip.open(path) as whole:
            (folder / path.name).write_bytes(gzip.compress(whole.read(size), 1))
    script = shutil.copy(ROOT / "examples" / "classify_images.py", folder)
    return ("python", script, "--data", folder, "--epochs", 1)


def check_training(host, environment, example):
    launcher = ("shardstep", "run", "--servers", 2, "--workers", 2, "--data-dir", "data")
    output = environment.start(host, *launcher, "--job", "example", "--", *example).succeeds(600)
    first, second = re.findall(r"weight digest: (\w+)", output)
    assert first == second
    assert float(re.search(r"test accuracy (\S+)", output)[1]) > 0.65
    environment.start(host, "shardstep-ckpt", "verify", "data", "--job", "example").succeeds()

    script = "import shardstep; print('>', shardstep.__version__, shardstep.__file__)"
    output = environment.start(host, "python", "-c", script).succeeds()
    assert f"> {VERSION} {environment.site}/" in output


def check_first_steps(host, environment):
    """The doctor, the README's script and the Trainer example, as a newcomer would run them."""
    environment.start(host, "shardstep", "doctor").succeeds()
    (script,) = (b for b in python_blocks() if b.page.name == "README.md" and b.file_name)
    (environment.folder / script.file_name).write_text(script.text)
    command, shown = usage_of(script)
    assert not missing_lines(shown, environment.start(host, *command).succeeds(600))

    example = shutil.copy(ROOT / "examples" / "with_trainer.py", environment.folder)
    command = ("shardstep", "run", "--workers", 2, "--", "python", example)
    losses = re.findall(r"'loss': '?([\d.]+)", environment.start(host, *command).succeeds(600))
    assert float(losses[-1]) < float(losses[0]) / 2


def test_the_wheel_trains_with_the_oldest_torch(host, wheel, environment, example):
    environment.pip_install(wheel, f"torch=={OLDEST_TORCH}").succeeds(LONG)
    check_training(host, environment, example)


def test_the_wheel_trains_with_the_tested_torch(host, wheel, environment, example):
    environment.pip_install(wheel, f"torch=={TESTED_TORCH}", *FOR_TRAINER).succeeds(LONG)
    check_training(host, environment, example)
    check_first_steps(host, environment)


@pytest.mark.parametrize("minor", range(10, 16), ids="python3.{}".format)
def test_every_python_loads_the_one_module(host, wheel, tmp_path, minor):
    where = "import sys; print(sys.executable)"
    found = host.start("env", f"python3.{minor}", "-c", where, PYENV_VERSION=f"3.{minor}")
    if found.wait() != 0:
        pytest.skip(f"there is no python3.{minor} on PATH")
    environment = Environment(tmp_path / "environment", found.output.strip())
    environment.pip_install("--no-deps", wheel, "nanobind-backend").succeeds(LONG)
    # From its own folder, since importing the package would need a torch for each Python.
    script = "import _core; print(_core.version, _core.state_array_names('Adam'))"
    in_package = ("env", "--chdir", environment.site / "shardstep", "python", "-c", script)
    assert environment.start(host, *in_package).succeeds().startswith(f"{VERSION} ['exp_avg'")


def test_a_git_url_trains_the_example(host, repository, environment, example, tmp_path):
    # To spare a download, torch is that of the tests. Python reads no .pth file of a folder that it
    # gets to this way, so the build in the checkout stays out of sight.
    torch_folder = Path(pytest.importorskip("torch").__file__).parent.parent
    (environment.site / "torch.pth").write_text(f"{torch_folder}\n")
    # With these two, ccache can use what the wheel's build compiled.
    cached = {"CCACHE_BASEDIR": tmp_path, "SKBUILD_BUILD_DIR": "build-wheel"}
    environment.pip_install(repository, TMPDIR=tmp_path, **cached).succeeds(LONG)
    check_training(host, environment, example)
    check_first_steps(host, environment)


def test_a_git_url_names_the_system_packages_that_are_missing(repository, environment, tmp_path):
    hidden = {"PKG_CONFIG_LIBDIR": tmp_path, "CMAKE_ARGS": "-DCMAKE_DISABLE_FIND_PACKAGE_hwy=ON"}
    pip = environment.pip_install("--no-deps", repository, **hidden)
    assert pip.wait(LONG) == 1
    packages = re.search(r"apt-get install (.*)", pip.output)[1].split()
    assert {"libhwy-dev", "librocksdb-dev"} <= set(packages)
    assert "libfmt-dev" not in packages


@pytest.mark.parametrize("program", PROGRAMS)
def test_each_program_tells_its_version(host, without_torch, program):
    output = without_torch.start(host, program, "--version").succeeds()
    assert output == f"{program} {VERSION}\n"


def test_exit_codes_are_the_programs_own(host, without_torch):
    without_torch.start(host, "shardstep-ckpt", "--no-such-flag").fails(64)
    without_torch.start(host, "shardstep", "run", "--", "sh", "-c", "exit 42").fails(42)


def test_the_command_becomes_the_server_and_gets_its_signals(host, without_torch, tmp_path):
    flags = ("--listen", "127.0.0.1:0", "--data-dir", tmp_path)
    server = without_torch.start(host, "shardstep-server", *flags)
    server.expect("listening on")
    assert Path(f"/proc/{server.pid}/exe").resolve().name == "shardstep-server"
    server.signal(signal.SIGTERM)
    server.succeeds()


def test_a_closed_pipe_ends_a_command_as_it_ends_the_bare_program(without_torch):
    def status(program):
        with subprocess.Popen(["true"], stdin=subprocess.PIPE) as reader:
            reader.wait()
            return subprocess.run([program, "--help"], stdout=reader.stdin).returncode

    bare = without_torch.site / "shardstep_programs" / "bin" / "shardstep-ckpt"
    assert status(without_torch.folder / "bin" / "shardstep-ckpt") == status(bare) != 0


def test_run_finds_the_server_without_a_path(host, without_torch):
    command = (without_torch.folder / "bin" / "shardstep", "run", "--", "/bin/true")
    host.start(*command, PATH="/nowhere", PYTHONPATH=None).succeeds()


def test_only_the_manylinux_libraries_come_from_the_host(host, without_torch, tmp_path):
    site = without_torch.site
    module = site / "shardstep" / "_core.abi3.so"
    programs = [site / "shardstep_programs" / "bin" / name for name in PROGRAMS]
    listing = without_torch.start(host, "ldd", module, *programs).succeeds()
    assert "not found" not in listing
    flags = ("--listen", "127.0.0.1:0", "--data-dir", tmp_path)
    server = without_torch.start(host, "shardstep-server", *flags)
    server.expect("listening on")
    # The second has what was opened after the start too.
    for text in (listing, Path(f"/proc/{server.pid}/maps").read_text()):
        paths = {Path(path) for path in re.findall(r"\s(/\S+\.so\b\S*)", text)}
        assert any(path.name.startswith("librocksdb") for path in paths)
        outside = {path.name for path in paths if not path.is_relative_to(site)}
        assert {name for name in outside if not MANYLINUX.fullmatch(name)} == set()


def test_every_library_in_the_wheel_has_its_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    licences = {Path(name).name for name in names if ".dist-info/licenses/" in name}
    libraries = re.findall(r"shardstep\.libs/(\S+)-[0-9a-f]{8}(\S+)", "\n".join(names))
    assert len(libraries) > 10
    for stem, suffix in libraries:
        owner = subprocess.check_output(["dpkg", "-S", f"*/{stem}{suffix}"], text=True)
        assert owner.split(":")[0] in licences
    assert {"nanobind", "cppzmq-dev", "Apache-2.0"} <= licences
