"""What a job of local steps takes, and what it refuses by name."""

import pytest
import torch
from torch import nn, optim

import shardstep
from tests.local.walker import Walker


def wrap(servers, model=None, **settings):
    model = model or nn.Linear(2, 2)
    stock = optim.SGD(model.parameters(), lr=0.1)
    return shardstep.DistributedOptimizer(model, stock, servers=servers, **settings)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"mode": "sync", "local_steps": 5}, 'only for the mode "local"'),
        ({"mode": "sync", "wire": "int4"}, 'wire="int4" is for mode="local"'),
        ({"mode": "async", "wire": "int8"}, "asynchronous"),
        ({"local_steps": 0}, "local_steps is 0"),
        ({"local_steps": 3, "fragments": 4}, "a round comes every 0 steps"),
        ({"local_steps": 8, "fragments": 4, "delay": 3}, "the delay, which is 3"),
        ({"outer_lr": 0}, "outer_lr is 0"),
        ({"outer_momentum": 1}, "outer_momentum 1"),
        ({"grace": 0}, "grace is 0"),
        ({"step_on": "servers"}, "Leave step_on out"),
        ({"ema_decay": 0.9}, "AveragedModel"),
        ({"overlap": True}, "overlap needs every rank at once"),
    ],
)
def test_a_setting(host, settings, words):
    with pytest.raises(shardstep.UsageError, match=words):
        wrap(host.server().address, **{"mode": "local"} | settings)


def test_a_call_that_it_refuses_leaves_the_job_usable(host):
    walker = Walker(host, host.server().address)
    for call, words in (
        (walker.job.join, r"calls close\(\)"),
        (walker.job.push_weights, "one of local steps"),
        (lambda: next(walker.job.slots(1)), "plain DataLoader"),
        (lambda: walker.job.register_state("it", nn.Linear(1, 1)), "by job.step"),
    ):
        with pytest.raises(shardstep.UsageError, match=words):
            call()
    walker.walk(4)
    assert walker.position == 4


def test_a_parameter_that_thaws(host):
    model = nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    optimizer = wrap(host.server().address, model, mode="local", local_steps=1)
    model.bias.requires_grad_()
    model(torch.ones(2)).sum().backward()
    with pytest.raises(shardstep.UsageError, match='"bias" has a gradient, and was frozen'):
        optimizer.step()


def test_a_table(host):
    with pytest.raises(shardstep.UsageError, match="needs the servers at every step"):
        shardstep.DistributedOptimizer(
            shardstep.Embedding("t", 4), servers=host.server().address, mode="local"
        )


@pytest.mark.parametrize("scaler", [torch.amp.GradScaler, shardstep.GradScaler])
def test_one_worker_that_averages_is_plain_torch_with_sparse_gradients_and_a_scaler(host, scaler):
    def train(optimizer, model, scaler):
        for step in range(7):
            optimizer.zero_grad()
            loss = model(torch.tensor([step % 3, 4])).square().sum() * (
                torch.inf if step == 2 else 1
            )
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    ours, theirs = (
        nn.Embedding.from_pretrained(torch.ones(5, 2), False, sparse=True) for _ in "ab"
    )
    settings = {"local_steps": 3, "outer_lr": 1, "outer_momentum": 0, "delay": 0}
    with wrap(host.server().address, ours, mode="local", **settings) as optimizer:
        train(optimizer, ours, scaler("cpu"))
    train(optim.SGD(theirs.parameters(), lr=0.1), theirs, torch.amp.GradScaler("cpu"))
    torch.testing.assert_close(ours.weight, theirs.weight)
