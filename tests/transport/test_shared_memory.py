"""Payloads between processes of one host."""

import os
import signal
from pathlib import Path

import pytest

from tests.processes import BIN, wait_until
from tests.transport.jobs import MODEL_BYTES, train_and_count


def segments(process):
    """The permissions of each mapping of Shardstep's shared memory."""
    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return {line.split()[1] for line in lines if "memfd:shardstep" in line}


def test_it_is_chosen_unasked_and_either_side_can_refuse_it(host):
    server = host.server()
    digest, crossings = train_and_count(server, job="shared")
    assert crossings < 0.01
    by_tcp = (digest, pytest.approx(2, abs=0.02))
    assert train_and_count(server, job="tcp", shared_memory=0) == by_tcp
    assert train_and_count(host.server("--shared-memory", "0")) == by_tcp


def test_when_it_is_short_the_rest_goes_over_tcp_and_both_sides_say_so(host, capfd):
    digest, _ = train_and_count(host.server())
    server = host.server("--shared-memory", MODEL_BYTES // 2)
    short_digest, crossings = train_and_count(server, shared_memory=MODEL_BYTES // 2)
    assert short_digest == digest
    assert 0.1 < crossings < 1.9
    for log in (capfd.readouterr().err, server.expect("shared memory is short.*").string):
        assert log.count("the rest goes over TCP: the limit of 512") == 1


@pytest.fixture
def job(host, images):
    server = host.server()
    workers = host.workers(
        2,
        *(BIN / "shardstep-worker", "--model", "mlp", "--data", images, "--width", 1024),
        *("--batch-size", 8, "--steps", 10**9, "--log-every", 5),
        SHARDSTEP_SERVERS=server.address,
        SHARDSTEP_TIMEOUT=5,
    )
    workers[0].expect("step 5/")
    return server, workers


def test_each_side_only_reads_the_others_and_nothing_outlasts_a_kill(job):
    server, workers = job
    assert segments(server) == segments(workers[0]) == {"rw-s", "r--s"}
    assert not [name for name in os.listdir("/dev/shm") if "shardstep" in name]
    for worker in workers:
        worker.kill()
    wait_until(lambda: not segments(server), "the server to let go")


def test_what_a_stopped_worker_has_borrowed_stays_until_it_is_gone(job):
    server, workers = job
    workers[1].signal(signal.SIGSTOP)
    workers[0].fails(75, "rank 1 has been silent")
    server.expect("idle after")
    assert segments(server)
    workers[1].signal(signal.SIGCONT)
    workers[1].fails(75)
    wait_until(lambda: not segments(server), "the server to let go")
