"""deploy/systemd. No systemd runs: its tools read the unit, and the test runs its command."""

import re
import shutil
import signal
import socket

import pytest

from tests.deploy.slow.machines import DEPLOY, new_token, run
from tests.processes import BIN, PATIENCE, tool

pytestmark = pytest.mark.slow

FOLDER = DEPLOY / "systemd"


@pytest.fixture(params=["token", "keys"])
def unit(request, tmp_path):
    """The unit as the manual installs it, with this build and a folder that stands for /etc."""
    etc, path = tmp_path / "etc", tmp_path / "units" / "shardstep-server.service"
    new_token(etc / "http-token")
    shutil.copy(FOLDER / "server.toml", etc)
    files = {path: FOLDER / path.name}
    if request.param == "token":
        new_token(etc / "token")
    else:
        tool("keygen", etc, program="shardstep")
        files[path.with_suffix(".service.d") / "keys.conf"] = FOLDER / "keys.conf"
    for target, source in files.items():
        target.parent.mkdir()
        text = source.read_text().replace("/usr/local/bin", str(BIN))
        target.write_text(text.replace("/etc/shardstep", str(etc)))
    return path


def setting(unit, name):
    """The words of a setting, which add up until an empty value clears them."""
    words = []
    for file in (unit, *unit.parent.glob("*.d/*.conf")):
        for value in re.findall(rf"^{name}=(.*)$", file.read_text(), re.MULTILINE):
            words = words + value.split() if value else []
    return words


def test_systemd_analyze_has_no_complaint(unit):
    # It only warns of a setting that it does not know.
    assert run("systemd-analyze", "verify", unit, code=None) == ""
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_the_units_command_gets_ready_with_only_its_credentials(unit, site, tmp_path):
    credentials, etc = tmp_path / "credentials", tmp_path / "etc"
    credentials.mkdir()
    for name, source in (entry.split(":") for entry in setting(unit, "LoadCredential")):
        shutil.copy(source, credentials / name)
        (credentials / name).chmod(0o440)  # As it looks with the ACL that systemd sets.

    def expanded(name):
        state = str(tmp_path / "state")
        return [w.replace("%d", str(credentials)).replace("%S", state) for w in setting(unit, name)]

    machine = site.machine()
    variables = dict(word.split("=") for word in expanded("Environment"))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(PATIENCE)
        server = machine.start(
            *expanded("ExecStart"), NOTIFY_SOCKET=tmp_path / "notify", **variables
        )
        assert b"READY=1" in manager.recv(4096).splitlines()

    listing = ("shardstep", "jobs", "list", "--servers=127.0.0.1:7100")
    machine.run(*listing, code=77)
    has_keys = (etc / "client.key").exists()
    machine.run(
        *listing, f"--key-file={etc}/client.key" if has_keys else f"--token-file={etc}/token"
    )
    token = (etc / "http-token").read_text().strip()
    assert machine.get("http://127.0.0.1:7101/metrics", token)[0] == 200
    server.signal(signal.SIGTERM)
    server.succeeds()
