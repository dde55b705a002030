"""When a process of a running job dies or stops, everybody else says which."""

import signal
import socket

import pytest

RUN_AGAIN = 75


def start_job(host, worker, **settings):
    servers = [host.server() for _ in range(2)]
    cluster = ",".join(server.address for server in servers)
    workers = [worker(cluster, rank, 3, **settings) for rank in range(3)]
    workers[0].expect("step 20/")
    return servers, cluster, workers


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_worker_is_named_long_before_the_timeout(host, worker, still_serves, victim, how):
    _, cluster, workers = start_job(host, worker, timeout=10**6)
    workers[victim].signal(how)
    assert workers.pop(victim).wait() != 0
    for process in workers:
        process.fails(RUN_AGAIN, f"rank {victim} disconnected")
    still_serves(cluster)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_server_is_named_long_before_the_timeout(host, worker, victim):
    servers, _, workers = start_job(host, worker, timeout=10**6)
    servers[victim].kill()
    for process in workers:
        process.fails(RUN_AGAIN, f"server {servers[victim].address} disconnected")
    survivor = servers[1 - victim]
    survivor.expect("warning: .*disconnected")
    worker(survivor.address, steps=3, job="new").succeeds()


def test_a_stopped_worker_is_named_at_the_timeout(host, worker, still_serves):
    _, cluster, workers = start_job(host, worker, timeout=5)
    workers.pop(1).signal(signal.SIGSTOP)
    for process in workers:
        process.fails(RUN_AGAIN, "rank 1 has been silent for 5 s")
    still_serves(cluster)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_stopped_server_is_named_at_the_timeout(host, worker, victim):
    servers, _, workers = start_job(host, worker, timeout=5)
    servers[victim].signal(signal.SIGSTOP)
    for process in workers:
        process.fails(RUN_AGAIN, servers[victim].address, "has been silent for 5 s")


def test_one_jobs_failure_leaves_another_training(host, worker):
    _, cluster, workers = start_job(host, worker)
    other = worker(cluster, job="other")
    other.expect("step 20/")
    workers[1].kill()
    workers[0].fails(RUN_AGAIN)
    other.expect(f"step {20 * (other.output.count('samples/s') + 2)}/")


@pytest.mark.parametrize("frame", [b"", b"not a message", b"\x08\0\0\0SSTP" + b"\xff" * 64])
def test_nonsense_gets_an_answer_and_the_server_goes_on(host, still_serves, frame):
    server = host.server()
    name, port = server.address.split(":")
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
    ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    with socket.create_connection((name, int(port))) as connection:
        connection.sendall(greeting + bytes([4, len(ready)]) + ready)
        answer = b""
        for awaited, then in ((b"ROUTER", bytes([0, len(frame)]) + frame), (b"damaged", b"")):
            while awaited not in answer:
                answer += (piece := connection.recv(4096))
                assert piece, answer
            connection.sendall(then)
    still_serves(server.address)
