"""The workers of a host sum their gradients, and only the sum crosses its link."""

import functools
import json
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from tests.elastic.forks import Forked
from tests.parity.backends import (
    Ddp,
    DdpWithoutMasters,
    OnWorkers,
    Shardstep,
    assert_all_match,
    assert_close,
    run_case,
)
from tests.parity.cases import CASES, TOLERANCES
from tests.processes import tool
from tests.ranks import Ranks
from tests.transport.jobs import MODEL_BYTES, WIDTH, new_model, wrap

NODES = (0, 0, 0, 1, 1)
STEPS = 6


@pytest.fixture(scope="module")
def two_hosts(servers, tmp_path_factory):
    with Ranks(3, servers, tmp_path_factory.mktemp("hosts"), nodes=[0, 0, 1]) as ranks:
        yield ranks


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("way", [Shardstep, OnWorkers])
def test_every_case_matches_ddp(two_hosts, way, name):
    has_masters = way is Shardstep or not name.endswith("float16_parameters")
    expected = two_hosts.run(run_case, Ddp if has_masters else DdpWithoutMasters, CASES[name])[0]
    assert_all_match(two_hosts.run(run_case, way, CASES[name]), expected, TOLERANCES[name])


@pytest.mark.parametrize("way", [{"overlap": True}, {"shared_memory": 1}], ids=["overlap", "short"])
def test_overlap_and_a_shortage_of_shared_memory_change_no_bit(two_hosts, way):
    case = CASES["adam_with_l2"]
    expected = two_hosts.run(run_case, Shardstep, case)[0]
    for result in two_hosts.run(run_case, functools.partial(Shardstep, **way), case):
        assert_close(result, expected, 0)


def train(servers, steps, stalls=False, **settings):
    model = new_model()
    with wrap(model, servers, **settings) as optimizer:
        job = optimizer.job
        while job.step < steps:
            torch.manual_seed(100 * job.step + job.rank)
            optimizer.zero_grad()
            model(torch.randn(WIDTH)).square().mean().backward()
            if stalls and job.step == 2 and job.rank == 1:
                print("stalled")
                threading.Event().wait()
            optimizer.step()
        job.checkpoint()
        if job.rank == 0:
            status = tool("status", "--json", "--servers", servers, program="shardstep")
            print("status", json.dumps(status["jobs"][0]))
        job.checkpoint()
    print("digest", job.digest())


@pytest.fixture
def start(host):
    def start_ranks(function, *arguments, nodes=NODES, **settings):
        places = [
            {"RANK": rank, "WORLD_SIZE": len(nodes), "GROUP_RANK": node}
            for rank, node in enumerate(nodes)
        ]
        return [Forked(host, function, *arguments, variables=each, **settings) for each in places]

    return start_ranks


def digest(ranks):
    (line,) = {rank.succeeds().partition("digest ")[2] for rank in ranks}
    assert line
    return line


def models_moved(ranks):
    status = json.loads(ranks[0].expect(r"status (.*)\n")[1])
    return status["received_bytes"] / MODEL_BYTES, status["sent_bytes"] / MODEL_BYTES


@pytest.mark.parametrize("step_on", ["servers", "workers"])
@pytest.mark.parametrize(("wire", "size"), [("fp32", 1), ("bf16", 0.5)])
def test_each_host_sends_and_gets_one_model_a_step(host, start, step_on, wire, size):
    moved = {}
    for setting in ("auto", "off"):
        settings = {"step_on": step_on, "wire": wire, "host_sums": setting}
        ranks = start(train, host.cluster(2), STEPS, **settings)
        digest(ranks)
        moved[setting] = models_moved(ranks)
    saved = (len(NODES) - len(set(NODES))) * STEPS * size
    # Where the workers step, each rank's checkpoint() may or may not upload a snapshot.
    assert moved["off"][1] - moved["auto"][1] == pytest.approx(saved, abs=0.1)
    if step_on == "servers":
        assert moved["off"][0] - moved["auto"][0] == pytest.approx(saved, abs=0.1)


@pytest.mark.parametrize("step_on", ["servers", "workers"])
def test_the_bits_depend_on_the_hosts_and_not_on_servers_or_chunks(host, start, step_on):
    def run(servers, **settings):
        return digest(start(train, host.cluster(servers), STEPS, step_on=step_on, **settings))

    expected = run(1)
    assert run(3, chunk_bytes=16384) == expected
    apart = run(1, host_sums="off")
    assert apart != expected
    assert run(1, nodes=[0] * len(NODES)) == apart, "a single host has no link to spare"


def test_a_stored_job_keeps_the_order_of_its_sums(host, start):
    servers = host.cluster(1)
    for job, first in (("apart", "off"), ("summed", "auto")):
        expected = digest(start(train, servers, STEPS, job=f"whole-{job}", host_sums=first))
        digest(start(train, servers, 2, job=job, host_sums=first))
        ranks = start(train, servers, STEPS, job=job)
        assert digest(ranks) == expected
        assert "last bits" not in ranks[0].output


def test_a_job_that_resumes_on_other_hosts_says_so(host, start):
    servers = host.cluster(1)
    digest(start(train, servers, 2))
    ranks = start(train, servers, STEPS, nodes=range(len(NODES)))
    digest(ranks)
    assert "first on hosts of 3 + 2 ranks, and now sums them rank by rank" in ranks[0].output


def test_insisting_where_the_hosts_cannot_sum_is_warned_of(host, start):
    ranks = start(train, host.cluster(1), 1, nodes=(0, 1, 0, 1), host_sums="on")
    digest(ranks)
    assert "the hosts cannot sum. That needs consecutive ranks" in ranks[0].output


@pytest.mark.parametrize("step_on", ["servers", "workers"])
def test_a_killed_carrier_is_named_and_the_job_resumes_with_its_bits(host, start, step_on):
    servers = host.cluster(2)
    ranks = start(train, servers, STEPS, stalls=True, step_on=step_on)
    ranks[1].expect("stalled")
    ranks.pop(1).signal(signal.SIGKILL)
    for rank in ranks:
        rank.fails(75, "rank 1 disconnected")
    resumed = digest(start(train, servers, STEPS, step_on=step_on))
    assert resumed == digest(start(train, servers, STEPS, step_on=step_on, job="whole"))


def in_a_group(servers, store, what_rank_1_does):
    os.environ["SHARDSTEP_SERVERS"] = servers
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("shardstep", f"file://{store}", rank=rank, world_size=size)
    dist.all_reduce(torch.ones(5))
    if rank != 1:
        dist.all_reduce(torch.ones(5))
    elif what_rank_1_does == "broadcast":
        dist.broadcast(torch.ones(5), 0)
    elif what_rank_1_does == "other-size":
        dist.all_reduce(torch.ones(6))
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("deed", "code", "phrase"),
    [
        ("broadcast", 78, "rank 1 is in broadcast() of 5 float32"),
        ("other-size", 78, "rank 1 is in all_reduce() of 6 float32"),
        ("leave", 75, "rank 1 has left"),
    ],
)
def test_a_rank_that_is_not_in_the_hosts_collective_is_named(
    host, start, tmp_path, deed, code, phrase
):
    ranks = start(in_a_group, host.cluster(1), tmp_path / "store", deed)
    for rank in (ranks[0], ranks[2]):
        rank.fails(code, phrase)
