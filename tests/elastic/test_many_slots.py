"""Servers keep only the sum of a step's delivered slots, and that changes no bit."""

import pytest
import torch
from torch import nn, optim

import shardstep
from tests.elastic.cluster import result
from tests.elastic.forks import Forked

STEPS = 3


def train(servers, slots, width=96, fixed=False, **settings):
    """Slots differ in their samples, and in which layers they use."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
    stock = optim.Adam(layers.parameters(), lr=0.01)
    settings |= {"servers": servers, "slots": None if fixed else slots}
    with shardstep.DistributedOptimizer(layers, stock, **settings) as optimizer:
        job = optimizer.job
        for step, slot in [(t, job.rank) for t in range(STEPS)] if fixed else job.slots(STEPS):
            torch.manual_seed(100 * step + slot)
            optimizer.zero_grad()
            used = [layers[0], *(layers[1:2] if slot == 0 else layers[2:3] if slot > 2 else [])]
            inputs = torch.randn(1 + slot % 3, width)
            sum(layer(inputs).square().sum() for layer in used).backward()
            optimizer.step(samples=len(inputs))
    print("result:", job.digest())


@pytest.mark.parametrize("shared_memory", [0, None], ids=["tcp", "shared-memory"])
def test_folded_slots_give_the_bits_of_a_fixed_job(host, shared_memory):
    servers, slots = host.cluster(2), 5
    places = [{"RANK": rank, "WORLD_SIZE": slots} for rank in range(slots)]
    ranks = [Forked(host, train, servers, slots, fixed=True, variables=each) for each in places]
    expected = result(*ranks)
    for count in (1, 2):
        settings = {"job": f"elastic-{count}", "shared_memory": shared_memory}
        workers = [Forked(host, train, servers, slots, **settings) for _ in range(count)]
        assert result(*workers) == expected


def test_a_server_with_room_for_a_few_slots_runs_a_job_of_many(host):
    width, slots = 1024, 32
    model_mib = 4 * 4 * width * width // 2**20
    tight = host.server("--memory", f"{10 * model_mib}MiB")
    workers = [Forked(host, train, tight.address, slots, width, shared_memory=0) for _ in range(3)]
    outcome = result(*workers)
    assert tight.memory("VmHWM") < (10 * model_mib + 48) * 2**20
    assert outcome == result(Forked(host, train, host.cluster(1), slots, width))
