"""A rank that is late, dead or in another collective is named, and so is what each side does."""

import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.elastic.forks import Forked
from tests.processes import tool, wait_until


def _be_rank(store, rank, size, timeout, script):
    limit = timedelta(seconds=timeout)
    # Only the script's collectives are to run out of time, and not a slow start.
    store = dist.FileStore(store, size)
    store.set(f"started {rank}", "")
    store.wait([f"started {each}" for each in range(size)])
    dist.init_process_group("shardstep", store=store, rank=rank, world_size=size, timeout=limit)
    script(rank)
    dist.destroy_process_group()


@pytest.fixture
def server(host):
    return host.server()


@pytest.fixture
def launch(host, server, tmp_path):
    def start(script, size=2, timeout=600, **variables):
        variables["SHARDSTEP_SERVERS"] = server.address
        store = str(tmp_path / "store")
        return [
            Forked(host, _be_rank, store, rank, size, timeout, script, variables=variables)
            for rank in range(size)
        ]

    return start


def last_rank_stalls(rank):
    dist.broadcast(torch.ones(3), 0)
    print("ready")
    if rank == dist.get_world_size() - 1:
        threading.Event().wait()
    dist.all_reduce(torch.ones(5))


WAITING = "is in all_reduce() of 5 float32 with SUM, which rank 2 has not reached"
LATE = "rank 2 is alive, and its last collective was broadcast() of 3 float32 from rank 0"


def test_a_late_rank(launch):
    for rank in launch(last_rank_stalls, 3, timeout=4)[:2]:
        rank.fails(69, "timed out", WAITING, LATE)


def test_status_and_the_waiting_ranks_name_a_late_rank_before_the_timeout(launch, server):
    ranks = launch(last_rank_stalls, 3, SHARDSTEP_TIMEOUT=4)
    status = ("status", "--servers", server.address)
    wait_until(lambda: LATE in tool(*status, program="shardstep"), "the status to name rank 2")
    ranks[0].expect("which rank 2 has not reached")
    assert all(rank.running() for rank in ranks)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_dead_rank(launch, number):
    *others, victim = launch(last_rank_stalls, 3, SHARDSTEP_TIMEOUT=4)
    for rank in (*others, victim):
        rank.expect("ready")
    victim.signal(number)
    for rank in others:
        rank.fails(75, "all_reduce() of 5 float32 with SUM failed on rank", "rank 2")


def test_a_dead_server(launch, server):
    waiting, _ = launch(last_rank_stalls)
    waiting.expect("ready")
    server.kill()
    waiting.fails(75, "all_reduce() of 5 float32", server.address)


def rank_1_ends_early(rank):
    if rank == 0:
        dist.barrier()


def test_a_rank_that_has_ended(launch):
    waiting, ended = launch(rank_1_ends_early)
    ended.succeeds()
    waiting.fails(75, "rank 1 has left", "barrier()")


def other_collective(rank):
    dist.barrier() if rank else dist.all_reduce(torch.ones(5))


def other_size(rank):
    dist.all_reduce(torch.ones(500_000 if rank else 5))


def other_root(rank):
    dist.broadcast(torch.ones(5), rank)


@pytest.mark.parametrize(
    ("script", "first", "second"),
    [
        (other_collective, "all_reduce() of 5 float32 with SUM", "barrier()"),
        (other_size, "all_reduce() of 5 float32 with SUM", "all_reduce() of 500000 float32"),
        (
            other_root,
            "broadcast() of 5 float32 from rank 0",
            "broadcast() of 5 float32 from rank 1",
        ),
    ],
)
def test_ranks_in_different_collectives(launch, script, first, second):
    for rank in launch(script):
        rank.fails(78, f"rank 0 is in {first} where rank 1 is in {second}")


def other_group(rank):
    group = dist.new_group()
    dist.barrier(group) if rank else dist.all_reduce(torch.ones(5))


def test_ranks_in_different_groups(launch):
    for rank in launch(other_group, timeout=4):
        rank.fails(78, "is in all_reduce() of 5", "is in barrier() in the group of ranks [0, 1]")


def one_backward_too_many(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1))
    for _ in range(3 + rank):
        model(torch.ones(3)).backward()
    dist.barrier()


def test_ddps_backward_raises_the_cause(launch):
    for rank in launch(one_backward_too_many):
        assert rank.wait() != 0
        assert "rank 0 is in barrier() where rank 1 is in all_reduce() of 4" in rank.output


def start_alone(store):
    limit = timedelta(seconds=1)
    dist.init_process_group("shardstep", f"file://{store}", limit, world_size=3, rank=1)


def test_ranks_that_never_start(host, server, tmp_path):
    variables = {"SHARDSTEP_SERVERS": server.address}
    alone = Forked(host, start_alone, tmp_path / "store", variables=variables)
    alone.fails(69, "to make the process group: 0, 2.")


def test_no_servers(host, tmp_path):
    Forked(host, start_alone, tmp_path / "store").fails(64, "SHARDSTEP_SERVERS")
