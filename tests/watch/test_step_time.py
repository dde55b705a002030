"""`shardstep status` says where a step's time goes."""

import itertools
import re
import time

import pytest
import torch
from torch import nn, optim

import shardstep
from tests.elastic.forks import Forked
from tests.processes import tool, wait_until


def train(seconds, **settings):
    model = nn.Linear(4, 4)
    with shardstep.DistributedOptimizer(model, optim.SGD(model.parameters()), **settings) as step:
        for _ in itertools.count():
            time.sleep(seconds)
            step.zero_grad()
            model(torch.ones(4)).sum().backward()
            step.step()


@pytest.mark.parametrize("step_on", ["servers", "workers"])
def test_a_slow_rank_is_named(host, step_on):
    servers = host.cluster(2)
    for rank, seconds in enumerate([0.02, 0.3, 0.02]):
        variables = {"SHARDSTEP_SERVERS": servers, "RANK": rank, "WORLD_SIZE": 3}
        Forked(host, train, seconds, step_on=step_on, variables=variables)

    def look():
        text = tool("status", "--servers", servers, program="shardstep")
        return "advice:     the others wait for rank 1. Even out the work" in text and text

    text = wait_until(look, "the status to name rank 1")
    assert re.search(r"time: +compute \S+ ms, link \S+ ms, servers \S+ ms, slow rank 1: \d+", text)
