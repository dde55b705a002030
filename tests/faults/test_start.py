"""A job starts in any order, or says why it does not."""

import socket

import pytest

from tests.processes import BIN, reserved_port

UNAVAILABLE, MISMATCH, USAGE = 69, 78, 64


def test_workers_may_start_before_their_servers(host, worker):
    with reserved_port() as first, reserved_port() as second:
        addresses = [f"127.0.0.1:{port}" for port in (first, second)]
        workers = [worker(",".join(addresses), rank, 2, steps=5) for rank in (1, 0)]
        workers[0].expect(f"has waited .* finds no server at {addresses[0]}")
        for address in reversed(addresses):
            host.server(listen=address)
        for process in workers:
            process.succeeds()


def test_a_wrong_port_is_named(worker):
    with reserved_port() as port:
        process = worker(f"127.0.0.1:{port}", 1, 2, timeout=1)
        process.fails(UNAVAILABLE, f"rank 1 of 2 finds no server at 127.0.0.1:{port}", "refuses")


def test_a_port_of_another_program_is_named(worker):
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        worker(address, timeout=1).fails(UNAVAILABLE, address, "as a Shardstep server")


def test_missing_ranks_are_named(host, worker, still_serves):
    servers = host.cluster(2)
    worker(servers, 1, 4, timeout=2).fails(
        UNAVAILABLE, f"ranks 0, 2 and 3 of 4 have not reached {servers.split(',')[0]}"
    )
    still_serves(servers)


@pytest.mark.parametrize(
    ("second", "phrases"),
    [
        ((0, 2), ["two workers claim rank 0"]),
        ((1, 3), ["the world size is", "2 on rank 0", "3 on rank 1"]),
        ((1, 2, "--width", 64), ['"1.weight"', "[128, 100] on rank 0", "[64, 100] on rank 1"]),
        ((1, 2, "--layers", 3), ['"5.weight"', "[4, 128] on rank 0", "[128, 128] on rank 1"]),
        ((1, 2, "--optimizer", "sgd"), ["AdamW on rank 0", "SGD on rank 1"]),
        ((1, 2, "--lr", 0.5), ["lr of parameter group 0 is 0.001 on rank 0 and 0.5 on rank 1"]),
        ((1, 2, "--clip", 2), ["max_norm", "not given on rank 0 and 2 on rank 1"]),
    ],
)
def test_workers_that_disagree_all_hear_how(host, worker, still_serves, second, phrases):
    servers = host.cluster(2)
    for process in [worker(servers, 0, 2), worker(servers, *second)]:
        process.fails(MISMATCH, *phrases)
    still_serves(servers)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (0, 1)])
def test_a_reordered_or_shorter_server_list_is_named(host, worker, order):
    addresses = host.cluster(3).split(",")
    lists = [",".join(addresses), ",".join(addresses[i] for i in order)]
    for process in [worker(lists[rank], rank, 2) for rank in range(2)]:
        process.fails(MISMATCH, *lists, "same order")
    worker(lists[0], steps=3, job="next").succeeds()


def test_a_second_claim_on_a_running_job_is_refused_and_harms_nothing(host, worker):
    servers = host.cluster(1)
    first = worker(servers)
    first.expect("step 20/")
    worker(servers).fails(MISMATCH, "already running", "rank 0 is taken")
    first.expect(f"step {20 * (first.output.count('samples/s') + 2)}/")


def test_one_server_under_two_names_is_refused(host, worker):
    address = host.server().address
    worker(f"{address},{address.replace('127.0.0.1', 'localhost')}").fails(USAGE, "the same server")


def test_a_job_that_does_not_fit_is_refused_with_both_sizes(host, worker):
    servers = host.cluster(1, "--memory", "1MiB")
    # The coordinator has taken its own part by then.
    worker(servers, 0, 1, "--width", 512).fails(UNAVAILABLE, "needs 8.5 MiB", "1022.9 KiB free")
    worker(servers, steps=3).succeeds()


def test_a_taken_port_is_named(host):
    address = host.server().address
    host.launch_server(listen=address).fails(UNAVAILABLE, f"{address}: the port is taken")


def test_a_second_server_on_one_folder_is_refused(host, tmp_path):
    command = (BIN / "shardstep-server", "--listen", "0", "--data-dir", tmp_path / "same")
    host.start(*command).expect("listening on")
    host.start(*command).fails(UNAVAILABLE, "another server is using", "same")


def test_a_server_listens_on_loopback_unless_told_otherwise(host):
    assert host.server(listen=":0").address.startswith("127.0.0.1:")
    assert "127.0.0.1:7100" in host.start(BIN / "shardstep-server", "--help").succeeds()


def test_a_server_list_works_as_people_type_it(host, worker):
    first, second = (host.server().address.split(":")[1] for _ in range(2))
    worker(f"  tcp://localhost:{first} ,\r\n 127.0.0.1:{second},\n", steps=3).succeeds()


def test_servers_work_over_ipv6(host, worker):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    addresses = [host.server(listen="[::1]:0").address for _ in range(2)]
    assert addresses[0].startswith("[::1]:")
    worker(",".join(addresses), steps=3).succeeds()
