"""Servers and workers on hosts of their own, with the workers behind NAT and a firewall."""

import json
import re
import sys

import pytest

from tests.deploy import train
from tests.deploy.slow.machines import new_token
from tests.processes import tool

pytestmark = pytest.mark.slow

RULES = """
table ip router {
  counter inward {}
  counter outward {}
  chain forward {
    type filter hook forward priority filter; policy drop;
    ct state established,related accept
    iifname "servers" oifname "servers" accept
    iifname "workers" oifname "servers" counter name outward accept
    oifname "workers" counter name inward reject
  }
  chain postrouting {
    type nat hook postrouting priority srcnat;
    iifname "workers" oifname "servers" masquerade
  }
}
"""
LISTEN = """
import socket
listener = socket.create_server(("", 9000))
print("ready", flush=True)
while True:
    print("called by", listener.accept()[1][0], flush=True)
"""


class Hosts:
    def __init__(self, site):
        self.router = site.machine()
        servers = self.router.add_network("servers", "10.0.0")
        workers = self.router.add_network("workers", "192.168.0")
        self.servers = [servers.machine(), servers.machine()]
        self.workers = [workers.machine(), workers.machine()]
        self.router.run("tee", "/proc/sys/net/ipv4/ip_forward", stdin="1")
        self.router.run("nft", "-f", "-", stdin=RULES)

    def connections(self, direction):
        """How many packets have tried to begin one through the router."""
        counter = self.router.run("nft", "list", "counter", "ip", "router", direction)
        return int(re.search(r"packets (\d+)", counter)[1])


def dial(caller, callee, code=0):
    script = f"import socket; socket.create_connection(('{callee.address}', 9000))"
    return caller.run(sys.executable, "-c", script, code=code)


def test_the_router_lets_workers_dial_out_and_nobody_dial_them(site):
    hosts = Hosts(site)
    server, worker = hosts.servers[0], hosts.workers[0]
    at_server, at_worker = (m.start(sys.executable, "-c", LISTEN) for m in (server, worker))
    at_server.expect("ready")
    at_worker.expect("ready")

    dial(worker, server)
    at_server.expect(r"called by 10\.0\.0\.1\n")  # The router's address.
    assert hosts.connections("outward") > 0 and hosts.connections("inward") == 0
    assert "Connection refused" in dial(server, worker, code=1)
    assert hosts.connections("inward") > 0
    dial(hosts.router, worker)  # So it was the firewall that refused.


def secrets(kind, folder):
    """The variables of a server and of a worker."""
    if kind == "token":
        new_token(folder / "token")
        return [{"SHARDSTEP_TOKEN_FILE": folder / "token"}] * 2
    tool("keygen", folder, program="shardstep")
    return [{"SHARDSTEP_KEY_FILE": folder / name} for name in ("server.key", "client.key")]


@pytest.mark.parametrize("kind", ["token", "keys"])
def test_a_job_trains_and_nobody_tries_to_dial_a_worker(site, tmp_path, kind):
    hosts = Hosts(site)
    of_server, of_worker = secrets(kind, tmp_path / "ours")
    for machine in hosts.servers:
        flags = ("--listen=*:7100", "--data-dir", tmp_path / machine.name)
        machine.start("shardstep-server", *flags, **of_server).expect("listening on")
    job = {
        "SHARDSTEP_SERVERS": ",".join(f"{machine.address}:7100" for machine in hosts.servers),
        "WORLD_SIZE": 2,
    }

    workers = [
        machine.start(*train.COMMAND, RANK=rank, **job, **of_worker)
        for rank, machine in enumerate(hosts.workers)
    ]
    digests = train.digests("".join(worker.succeeds() for worker in workers))
    assert hosts.connections("outward") >= 4 and hosts.connections("inward") == 0

    on_one_host = site.machine().run("shardstep", "run", "--workers=2", "--", *train.COMMAND)
    assert len(digests) == 2 and digests == train.digests(on_one_host)

    listing = ("shardstep", "jobs", "list")
    assert "default" in hosts.workers[0].run(*listing, **job, **of_worker)
    for other in ({}, secrets(kind, tmp_path / "theirs")[1]):
        hosts.workers[0].run(*listing, code=77, **job, **other)


def test_the_doctor_warns_of_an_open_server_and_of_a_list_that_others_cannot_use(site, tmp_path):
    hosts = Hosts(site)
    server, worker = hosts.servers[0], hosts.workers[0]
    for machine, listen in ((server, "--listen=*:7100"), (worker, "--listen=127.0.0.1:7100")):
        flags = (listen, "--insecure", "--data-dir", tmp_path / machine.name)
        machine.start("shardstep-server", *flags).expect("listening on")

    def warnings(machine, servers):
        flags = ("--no-python", "--no-rate", "--json", "--servers", servers)
        findings = json.loads(machine.run("shardstep", "doctor", *flags))["findings"]
        warned = [each for each in findings if each["level"] == "warning"]
        return {
            (each["subject"], each["check"]) for each in warned if each["subject"] != "this host"
        }

    assert warnings(server, "127.0.0.1:7100") == {("server 127.0.0.1:7100", "access")}
    assert warnings(worker, f"127.0.0.1:7100,{server.address}:7100") == {
        (f"server {server.address}:7100", "access"),
        ("the cluster", "server list"),
    }
