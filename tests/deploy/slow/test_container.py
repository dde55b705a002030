"""deploy/container. No image is built: the files are validated, and their commands are run."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.deploy import train
from tests.deploy.slow.machines import DEPLOY, run
from tests.processes import BIN, ROOT

pytestmark = pytest.mark.slow

CONTAINERFILE = (DEPLOY / "container" / "Containerfile").read_text().replace("\\\n", " ")
STAGES = dict(re.findall(r"^FROM \S+ AS (\S+)(.*?)(?=^FROM|\Z)", CONTAINERFILE, re.M | re.S))
SETUP = (DEPLOY / "setup.sh").read_text()
TOKEN = "0123456789abcdef" * 4


def compose(**keywords):
    flags = ("--file", DEPLOY / "container" / "compose.yaml", "config", "--format=json")
    return run("docker-compose", *flags, **keywords)


def packages(stage):
    return set(re.search(r"--no-install-recommends([^&\n]*)", STAGES[stage])[1].split())


def command(service):
    stage = "server" if service["image"].startswith("shardstep-server:") else "worker"
    return json.loads(re.search(r"^CMD (.*)", STAGES[stage], re.M)[1])


def test_compose_wants_a_token():
    assert "SHARDSTEP_TOKEN is missing" in compose(code=1)


def test_the_build_installs_what_the_setup_script_does():
    wanted = set(re.search(r"^packages=\((.*?)\)", SETUP, re.M | re.S)[1].split())
    assert wanted - packages("sources") == {"ccache"}
    assert "torch==" + re.search(r"TORCH_VERSION=(\S+)", SETUP)[1] in STAGES["worker-build"]


def test_the_images_have_every_library_that_the_programs_link():
    import shardstep

    binaries = [BIN / name for name in ("shardstep", "shardstep-server", "shardstep-ckpt")]
    headers = run("readelf", "--dynamic", *binaries, shardstep._core.__file__)
    needed = set(re.findall(r"Shared library: \[(.*)\]", headers))
    installed = packages("runtime") | {"libc6", "libgcc-s1", "libstdc++6", "zlib1g"}
    files = {Path(line).name for line in run("dpkg-query", "--listfiles", *installed).splitlines()}
    assert needed and not needed - files


def test_every_image_is_named_for_this_release():
    version = run("shardstep", "--version").split()[1]
    files = [*DEPLOY.glob("container/*"), *DEPLOY.glob("kubernetes/*/*.yaml")]
    text = "".join(file.read_text() for file in files)
    assert set(re.findall(r"\bshardstep(?:-server)?:(\d+\.[\d.]+)", text)) == {version}


def test_the_services_commands_train_with_the_services_variables(site, tmp_path):
    services = json.loads(compose(SHARDSTEP_TOKEN=TOKEN))["services"]
    network = site.machine().add_network("lan", "10.0.0")
    worker = services.pop("worker")
    variables = worker["environment"]
    for name, service in services.items():
        machine = network.machine()
        volume = service["volumes"][0]["target"]
        words = [word.replace(volume, str(tmp_path / name)) for word in command(service)]
        machine.start(*words, **service["environment"]).expect("listening on")
        machine.run(*service["healthcheck"]["test"][1:], **service["environment"])
        variables["SHARDSTEP_SERVERS"] = variables["SHARDSTEP_SERVERS"].replace(
            name, machine.address
        )

    script = command(worker)[1].replace("/opt/shardstep", str(ROOT))
    workers = [
        network.machine().start(sys.executable, script, **variables)
        for _ in range(worker["deploy"]["replicas"])
    ]
    digests = train.digests("".join(worker.succeeds() for worker in workers))
    assert len(digests) == 3 and len(set(digests)) == 1
