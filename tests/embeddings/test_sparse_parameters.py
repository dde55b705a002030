"""What only a stock embedding with sparse=True does."""

import copy

import pytest
import torch
from torch import nn, optim

import shardstep
from tests.proxy import Proxy


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        ids = torch.randint(30, (9,), generator=torch.Generator().manual_seed(step))
        model(ids).sin().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("cls", [optim.Adagrad, optim.SparseAdam])
@pytest.mark.parametrize("when", ["before wrapping", "after wrapping"])
def test_training_goes_on_from_a_stock_state_dict(settings, cls, when):
    torch.manual_seed(0)
    local, model = (nn.Embedding(30, 4, sparse=True, padding_idx=3) for _ in range(2))
    stock, wrapped = cls(local.parameters(), lr=0.1), cls(model.parameters(), lr=0.1)
    train(local, stock, range(4))
    if when == "before wrapping":
        model.load_state_dict(local.state_dict())
        wrapped.load_state_dict(copy.deepcopy(stock.state_dict()))
    with shardstep.DistributedOptimizer(model, wrapped, **settings) as optimizer:
        if when == "after wrapping":
            model.load_state_dict(local.state_dict())
            optimizer.job.push_weights()
            optimizer.load_state_dict(stock.state_dict())
        train(local, stock, range(4, 8))
        train(model, optimizer, range(4, 8))
        actual = (model.weight, optimizer.state_dict()["state"])
    expected = (local.weight, stock.state_dict()["state"])
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_a_loop_that_never_zeroes(settings):
    torch.manual_seed(0)
    local = nn.Embedding(30, 4, sparse=True)
    model = copy.deepcopy(local)
    stock, wrapped = (optim.SGD(each.parameters(), lr=0.1) for each in (local, model))
    with shardstep.DistributedOptimizer(model, wrapped, **settings) as optimizer:
        for step in range(4):
            for module, stepper in ((local, stock), (model, optimizer)):
                module(torch.tensor([step, 9])).sin().sum().backward()
                stepper.step()
    torch.testing.assert_close(model.weight, local.weight, rtol=0, atol=1e-5)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_step_moves_only_the_rows_that_it_touches(settings, mode):
    model = nn.Embedding(20_000, 16, sparse=True)
    with Proxy(settings["servers"].split(",")[0], mean_bytes=1e18, seed=0) as proxy:
        settings |= {"servers": proxy.address, "mode": mode}
        stock = optim.Adagrad(model.parameters())
        with shardstep.DistributedOptimizer(model, stock, **settings) as optimizer:
            at_the_start = sum(proxy.forwarded)
            train(model, optimizer, range(10))
            assert sum(proxy.forwarded) - at_the_start < model.weight.nbytes / 20 < at_the_start


def test_sparse_adam_beside_adam(settings):
    torch.manual_seed(0)
    local = nn.Sequential(nn.Embedding(30, 4, sparse=True), nn.Linear(4, 2))
    model = copy.deepcopy(local)

    def stock_pair(each):
        return optim.SparseAdam(each[0].parameters(), 0.01), optim.Adam(each[1].parameters(), 0.01)

    sparse, dense = (
        shardstep.DistributedOptimizer(model, stock, name=type(stock).__name__, **settings)
        for stock in stock_pair(model)
    )
    with sparse, dense:
        for module, optimizers in ((local, stock_pair(local)), (model, (sparse, dense))):
            for step in range(6):
                module.zero_grad()
                module(torch.tensor([step, 9, 9])).sin().sum().backward()
                for optimizer in optimizers:
                    optimizer.step()
    torch.testing.assert_close(model.state_dict(), local.state_dict(), rtol=0, atol=1e-5)
