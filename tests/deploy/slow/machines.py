"""Hosts and networks made of network namespaces, which reach nothing but one another."""

import contextlib
import os
import shutil
import signal
import subprocess
import uuid

import pytest

from tests.processes import BIN, PATIENCE, ROOT, Host, clean_environment, tool

DEPLOY = ROOT / "deploy"
SEARCH_PATH = os.pathsep.join(
    [str(BIN), os.environ["PATH"], "/usr/sbin", str(ROOT / "build" / "deploy-tools" / "bin")]
)


def program(name):
    path = shutil.which(name, path=SEARCH_PATH)
    assert path, f"{name} is missing. deploy/setup-deploy-tests.sh installs it."
    return path


def run(name, *arguments, code=0, stdin="", **variables):
    """Runs a command to its end. Returns its output, with the errors unless it must succeed."""
    result = subprocess.run(
        [program(name), *map(str, arguments)],
        env=clean_environment(**{"PATH": SEARCH_PATH} | variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert code in (None, result.returncode), result.stdout + result.stderr
    return result.stdout if code == 0 else result.stdout + result.stderr


def new_token(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    tool("keygen", "--token", path, program="shardstep")
    return path.read_text().strip()


class Machine:
    """A network namespace. It shares the files and the host name of the real host."""

    def __init__(self, site):
        self._site = site
        self.name = f"shardstep-{uuid.uuid4().hex[:8]}"
        run("ip", "netns", "add", self.name)
        site.callback(self._remove)
        self.ip("link set lo up")

    def _remove(self):
        # Daemons such as slurmd leave children that are not ours to wait for.
        for pid in run("ip", "netns", "pids", self.name).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        run("ip", "netns", "delete", self.name)

    def _inside(self, name):
        return ("nsenter", f"--net=/run/netns/{self.name}", program(name))

    def ip(self, command):
        run("ip", "-netns", self.name, *command.split())

    def run(self, name, *arguments, **keywords):
        return run(*self._inside(name), *arguments, **keywords)

    def start(self, name, *arguments, **variables):
        return self._site.start(*self._inside(name), *arguments, PATH=SEARCH_PATH, **variables)

    def get(self, url, token=None):
        """The HTTP status, which is 0 if nothing answers, and the body."""
        header = "" if token is None else f"Authorization: Bearer {token}"
        flags = ("--silent", "--noproxy", "*", "--header", "@-", "--write-out", "%{http_code}")
        output = self.run("curl", *flags, url, stdin=header, code=None)
        return int(output[-3:]), output[:-3]

    def add_network(self, name, prefix):
        """A switch, on which this machine has the address PREFIX.1."""
        self.ip(f"link add name {name} type bridge")
        self.ip(f"address add {prefix}.1/24 dev {name}")
        self.ip(f"link set dev {name} up")
        return Network(self._site, self, name, prefix)


class Network:
    def __init__(self, site, gateway, name, prefix):
        self._site, self._gateway, self._name, self._prefix = site, gateway, name, prefix
        self._last = 1

    def machine(self):
        """A new machine on this network, with its `address`."""
        self._last += 1
        machine, port = self._site.machine(), f"{self._name}{self._last}"
        machine.address = f"{self._prefix}.{self._last}"
        self._gateway.ip(f"link add name {port} type veth peer name eth0 netns {machine.name}")
        self._gateway.ip(f"link set dev {port} master {self._name} up")
        machine.ip(f"address add {machine.address}/24 dev eth0")
        machine.ip("link set dev eth0 up")
        machine.ip(f"route add default via {self._prefix}.1")
        return machine


class Site(Host):
    """Makes machines, and removes them and all that runs on them when it closes."""

    def machine(self):
        if os.geteuid() != 0:
            pytest.skip("only root can make network namespaces")
        return Machine(self)
