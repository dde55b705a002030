import pytest
import torch
from torch import nn, optim

import shardstep
from tests.elastic.cluster import Cluster


@pytest.fixture
def cluster(host, tmp_path):
    return Cluster(host, tmp_path)


@pytest.fixture
def wrap(servers, request):
    """Makes a model with BatchNorm and its optimizer. Each `name` is a job of its own."""
    made = []

    def make(slots=3, **settings):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        settings = {"servers": servers, "job": request.node.nodeid, "slots": slots} | settings
        stock = optim.SGD(model.parameters(), lr=0.1)
        made.append(shardstep.DistributedOptimizer(model, stock, **settings))
        return model, made[-1]

    yield make
    for optimizer in made:
        optimizer.close()
