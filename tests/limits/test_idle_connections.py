"""Connections that say nothing take neither the files of a save nor the place of a worker."""

import contextlib
import os
import re
import resource
import signal
import socket
from pathlib import Path

import pytest

from tests.limits.raw_client import RawClient
from tests.processes import BIN, tool, wait_until
from tests.watch.watched import start_server

FILES = 128


def tcp(address):
    name, port = address.rsplit(":", 1)
    return socket.create_connection((name, int(port)))


def unix(server):
    own = set()
    for file in Path(f"/proc/{server.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(file))
    listed = re.findall(r"(\d+) @(shardstep-\w+)", Path("/proc/net/unix").read_text())
    (name,) = {name for inode, name in listed if f"socket:[{inode}]" in own}
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect("\0" + name)
    return connection


def greeted(server):
    """Past ZeroMQ's handshake, where a server without a secret cannot tell it from a worker."""
    try:
        return RawClient(server.address).socket
    except ConnectionError:
        return socket.socket()


CONNECT = {
    "zeromq": lambda server: tcp(server.address),
    "http": lambda server: tcp(server.http),
    "unix": unix,
    "greeted": greeted,
}


def train(host, server, job, *flags, **variables):
    command = (BIN / "light-worker", "--servers", server.address, "--job", job, *flags)
    return host.start(*command, **variables)


@pytest.mark.parametrize("kind", CONNECT)
def test_every_step_is_saved_during_a_flood(host, kind):
    server = start_server(host, "--threads", 1)
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (FILES, FILES))
    worker = train(host, server, "honest", "--endless", SHARDSTEP_CHECKPOINT_EVERY=1)
    worker.expect("step 2\n")
    for _ in range(2 * FILES):
        host.enter_context(CONNECT[kind](server))
    steps = worker.output.count("step")
    worker.expect(f"step {steps + 5}\n")
    worker.signal(signal.SIGUSR1)
    steps = int(re.search(r"right weights after (\d+)", worker.succeeds())[1])
    (job,) = tool("jobs", "list", "--json", "--data-dir", server.folder, program="shardstep")
    assert job["step"] == steps
    assert "Too many open files" not in server.output + worker.output
    if kind == "greeted":
        server.expect(f"turned away a connection, to keep within {FILES} open files")


def is_closed(connection):
    try:
        return connection.recv(64, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


def test_idle_connections_make_way_when_files_are_short(host):
    server = host.server("--threads", 1)
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (FILES, FILES))
    client = RawClient(server.address)
    host.callback(client.close)
    idle = [host.enter_context(tcp(server.address)) for _ in range(FILES)]
    server.expect(r"closed \d+ idle connection")
    wait_until(lambda: is_closed(idle[0]), "the oldest to be closed")
    train(host, server, "newcomer").succeeds()
    client.send("Hello")
    client.receive("Welcome")


@pytest.mark.parametrize("kind", ["zeromq", "unix"])
def test_idle_connections_do_not_count_towards_the_limit(host, kind):
    server = host.server("--max-connections", 12)
    for _ in range(50):
        host.enter_context(CONNECT[kind](server))
    train(host, server, "newcomer", "--elements", 100_000, "--endless").expect("step 2\n")
    assert "/memfd:" in Path(f"/proc/{server.pid}/maps").read_text(), "it has no shared memory"
