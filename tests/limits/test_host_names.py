"""Host names, from a resolver that is slow or changes its answer."""

import signal
import socket

import pytest

from tests.processes import BIN, reserved_port, wait_until


class Resolver:
    def __init__(self, folder):
        folder.mkdir()
        self._folder = folder
        # A sanitizer's runtime would otherwise insist on being the first library.
        self.variables = {
            "LD_PRELOAD": BIN / "mock-resolver.so",
            "MOCK_HOSTS": folder,
            "ASAN_OPTIONS": "verify_asan_link_order=0",
        }

    def answer(self, name, text):
        (self._folder / "next").write_text(text)
        (self._folder / "next").rename(self._folder / name)

    def wait_for_lookup(self, name):
        wait_until((self._folder / f"{name}.asked").exists, f"a lookup of {name}")


@pytest.fixture
def resolver(tmp_path):
    return Resolver(tmp_path / "hosts")


def train(host, servers, *flags, **variables):
    return host.start(BIN / "light-worker", "--servers", servers, *flags, **variables)


def by_name(server):
    return server.address.replace("127.0.0.1", "first.test")


@pytest.fixture
def waiting_shard(host, resolver, tmp_path):
    """A server whose lookup of its coordinator hangs, and the worker of that job."""
    resolver.answer("first.test", "hang")
    flags = ("--listen", 0, "--data-dir", tmp_path / "second", "--threads", 1)
    second = host.start(BIN / "shardstep-server", *flags, **resolver.variables)
    second.address = second.expect(r"listening on (\S+)\n")[1]
    working = Resolver(tmp_path / "working")
    working.answer("first.test", "127.0.0.1")
    worker = train(host, f"{by_name(host.server())},{second.address}", **working.variables)
    resolver.wait_for_lookup("first.test")
    return second, worker


@pytest.mark.parametrize("first_answer", ["127.0.0.1", "unknown", "127.0.0.9"])
def test_a_server_serves_other_jobs_during_a_lookup(host, resolver, waiting_shard, first_answer):
    server, worker = waiting_shard
    train(host, server.address, "--job", "other").succeeds()
    resolver.answer("first.test", first_answer)
    train(host, server.address, "--job", "another").succeeds()
    resolver.answer("first.test", "127.0.0.1")
    assert "has the right weights" in worker.succeeds()


def test_a_server_stops_during_a_lookup(waiting_shard):
    server, _ = waiting_shard
    server.signal(signal.SIGTERM)
    server.succeeds()


def test_a_worker_names_the_lookup_that_does_not_return(host, resolver):
    resolver.answer("first.test", "hang")
    worker = train(host, "first.test:7100", SHARDSTEP_TIMEOUT=1, **resolver.variables)
    worker.fails(69, "first.test:7100", "lookup (DNS) has not returned")


def test_further_connections_go_where_the_first_did(host, resolver):
    resolver.answer("first.test", "127.0.0.1")
    settings = {"SHARDSTEP_CONNECTIONS": 3, "SHARDSTEP_SHARED_MEMORY": 0}
    train(host, by_name(host.server()), **settings, **resolver.variables).succeeds()


def test_a_server_is_found_at_a_new_address_when_the_old_one_is_silent(host, resolver):
    with reserved_port() as port, socket.create_server(("127.0.0.2", port), backlog=0):
        # With its backlog full, the old address drops every SYN.
        host.enter_context(socket.create_connection(("127.0.0.2", port)))
        resolver.answer("first.test", "127.0.0.2")
        worker = train(host, f"first.test:{port}", SHARDSTEP_TIMEOUT=50, **resolver.variables)
        worker.expect("finds no server")
        host.server(listen=f"127.0.0.1:{port}")
        resolver.answer("first.test", "127.0.0.1")
        assert "has the right weights" in worker.succeeds()
