"""A small model, and jobs of one worker in this process."""

import itertools

import pytest
import torch
from torch import nn, optim

import shardstep

_jobs = itertools.count()


@pytest.fixture
def wrap(servers):
    def make(model, stock=None, **settings):
        stock = stock or optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        place = {"servers": servers, "job": f"alone-{next(_jobs)}", "rank": 0, "world_size": 1}
        return shardstep.DistributedOptimizer(model, stock, **(place | settings))

    return make


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Linear(100, 50)
