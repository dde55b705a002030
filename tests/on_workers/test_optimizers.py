"""Any optimizer gives what it gives under DDP, and resumes with the same bits."""

import functools
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardstep
from tests.on_workers.optimizers import AMPLIFYING, OPTIMIZERS, take_step
from tests.parity.backends import assert_all_match, assert_close
from tests.parity.net import CHUNK_BYTES, Net, batches
from tests.ranks import Ranks

STEPS = 12


def tensors_in(value, name):
    if isinstance(value, torch.Tensor | int | float):
        yield name, torch.as_tensor(value)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, f"{name}.{key}")


def train(name, wrap, die_at=None):
    """The weights, the buffers and all that the optimizers keep."""
    model = Net(dist.get_rank())
    stock = OPTIMIZERS[name](model.parameters())
    members = stock if isinstance(stock, list) else [stock]
    net, optimizers, first = wrap(model, stock, members)
    inputs, targets = batches(dist.get_rank())

    def loss(step):
        if step == die_at and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return nn.functional.mse_loss(net(inputs[step]), targets[step])

    for step in range(first, STEPS):
        take_step(optimizers, functools.partial(loss, step))
    if name == "schedule-free":
        optimizers[0].eval()
    getattr(optimizers[0], "close", lambda: None)()
    kept = {"model": model.state_dict(), "optimizers": [each.state_dict() for each in members]}
    return dict(tensors_in(kept, "")), first


def under_ddp(model, _, members):
    return nn.parallel.DistributedDataParallel(model), members, 0


def on_workers(model, stock, _, **settings):
    optimizer = shardstep.DistributedOptimizer(
        model, stock, step_on="workers", chunk_bytes=CHUNK_BYTES, **settings
    )
    return model, [optimizer], optimizer.job.step


@pytest.mark.parametrize(
    ("size", "name"),
    [(size, name) for name in OPTIMIZERS for size in ((2,) if name in AMPLIFYING else (2, 3))],
)
def test_it_matches_ddp(rank_groups, size, name):
    (expected, _), *_ = rank_groups[size].run(train, name, under_ddp)
    results = [result for result, _ in rank_groups[size].run(train, name, on_workers)]
    assert_all_match(results, expected, 1e-5)


def train_on_the_test_device(*arguments):
    with mock.patch.dict(os.environ, SHARDSTEP_TEST_DEVICE="1"):
        return train(*arguments)


@pytest.fixture(scope="module")
def mortals(servers, tmp_path_factory):
    with Ranks(2, servers, tmp_path_factory.mktemp("mortals")) as ranks:
        yield ranks


@pytest.mark.parametrize(
    ("name", "script"),
    [*((name, train) for name in OPTIMIZERS), ("Muon", train_on_the_test_device)],
)
def test_killed_and_resumed_it_has_the_same_bits(mortals, name, script):
    (expected, _), _ = mortals.run(train, name, on_workers)
    resuming = functools.partial(
        on_workers, job=f"killed-{name}-{script.__name__}", checkpoint_every=3
    )
    with pytest.raises((EOFError, ConnectionError, AssertionError)):
        mortals.run(script, name, resuming, 8)
    for result, first in mortals.run(script, name, resuming):
        assert first == 6
        assert_close(result, expected, 0)


def test_one_and_three_servers_give_the_same_bits(host, rank_groups):
    results = [
        rank_groups[3].run(train, "Muon", functools.partial(on_workers, servers=servers))[0][0]
        for servers in (host.cluster(1), host.cluster(3))
    ]
    assert_close(*results, 0)
