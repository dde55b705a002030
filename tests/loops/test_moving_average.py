"""ema_decay, against torch.optim.swa_utils."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim import swa_utils

import shardstep
from shardstep import MismatchError, UsageError
from tests.loops.training import learn
from tests.processes import tool

DECAY = 0.9


class Net(nn.Module):
    """It has tensors of several chunks, and some that are frozen, tied, or seldom used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 99), nn.BatchNorm1d(99), nn.Linear(99, 99))
        self.seldom = nn.ModuleList([nn.Linear(99, 99), nn.Linear(99, 1)])
        self.frozen = nn.Linear(99, 99).requires_grad_(False)
        self.tied = self.body[2]

    def forward(self, step):
        hidden = self.frozen(self.body(torch.randn(8, 4)))
        if step % 3 == 1:
            hidden = self.seldom[1](self.seldom[0](hidden))
        return hidden.square().mean() * (torch.inf if step == 5 else 1)


def oracle_for(model):
    lerp = swa_utils.get_ema_multi_avg_fn(DECAY)
    oracle = swa_utils.AveragedModel(model, multi_avg_fn=lerp, use_buffers=True)
    oracle.update_parameters(model)
    return oracle


def check(average, oracle, model):
    assert average.keys() == model.state_dict().keys()
    for name, value in average.items():
        source = oracle.module if value.is_floating_point() else model
        torch.testing.assert_close(value, source.state_dict()[name], rtol=0, atol=1e-6)
    assert not torch.allclose(average["seldom.0.weight"], model.seldom[0].weight, atol=1e-4)


def train(steps, addresses, job, oracle=None, max_norm=None, **settings):
    model = Net()
    oracle = oracle or oracle_for(model)
    settings = {"servers": addresses, "job": job, "chunk_bytes": 16384} | settings
    stock = optim.Adam(model.parameters(), 0.01, amsgrad=True)
    with shardstep.DistributedOptimizer(
        model, stock, ema_decay=DECAY, resume="allow", **settings
    ) as optimizer:
        for step, _ in optimizer.job.slots(
            steps, after_step=lambda _: oracle.update_parameters(model)
        ):
            model(step).backward()
            if max_norm is not None:
                optimizer.clip_grad_norm_(max_norm if step % 2 else 1e9)
            optimizer.step()
            if step == 2 and "slots" not in settings:
                optimizer.load_state_dict(optimizer.state_dict())
        average = optimizer.ema_state_dict()
    check(average, oracle, model)
    return average, oracle, model


@pytest.mark.parametrize("max_norm", [None, 1e-3])
@pytest.mark.parametrize("settings", [{}, {"slots": 3}, {"slots": 2, "shared_memory": 0}], ids=str)
def test_it_is_torchs_through_unused_frozen_clipped_and_skipped(
    servers, request, settings, max_norm
):
    train(9, servers, request.node.name, max_norm=max_norm, **settings)


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[n], second[n]) for n in first)


def test_it_is_resumed_resharded_and_exported_to_the_bit(host, tmp_path):
    first = [host.server(), host.server()]
    addresses = ",".join(server.address for server in first)
    whole, _, model = train(9, addresses, "whole", slots=2)
    oracle = train(4, addresses, "parts", slots=2)[1]
    folders = [tmp_path / f"new-{n}" for n in range(3)]
    old = [server.folder for server in first]
    tool("reshard", *old, "--job", "parts", "--shards", 3, "--out", *folders)
    second = ",".join(host.server(folder=folder).address for folder in folders)
    assert same(train(9, second, "parts", oracle, slots=2, chunk_bytes=32768)[0], whole)

    tool("verify", *folders)
    tool("export", *folders, "--ema", "--out", tmp_path / "average.safetensors")
    assert same(load_file(tmp_path / "average.safetensors"), whole)
    tool("export", *folders, "--out", tmp_path / "weights.safetensors")
    assert same(load_file(tmp_path / "weights.safetensors"), model.state_dict())
    evaluator = Net()
    assert shardstep.load_weights(evaluator, servers=second, job="parts", ema=True) == 9
    assert same(evaluator.state_dict(), whole)


def test_it_may_begin_in_a_later_run_but_is_never_dropped(wrap, capfd):
    model, optimizer = wrap(None)
    with optimizer:
        learn(model, optimizer)
    before = copy.deepcopy(model[0].weight)
    model, optimizer = wrap(None, resume="must", ema_decay=0.75)
    with optimizer:
        learn(model, optimizer)
        expected = before.lerp(model[0].weight, 0.25)
        torch.testing.assert_close(optimizer.ema_state_dict()["0.weight"], expected)
    assert "ema_decay was unset and is now 0.75" in capfd.readouterr().err
    with pytest.raises(MismatchError, match=r"ema_decay is 0.75 in the checkpoint .* and unset"):
        wrap(None, resume="must")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ema_decay": 0}, "ema_decay is 0"),
        ({"ema_decay": 1}, "below 1"),
        ({"ema_decay": 0.9, "mode": "async"}, "is asynchronous"),
        ({"ema_decay": 0.9, "step_on": "workers"}, "AveragedModel"),
        ({}, "keeps no moving average"),
    ],
)
def test_where_there_can_be_none_that_is_said(wrap, settings, message):
    with pytest.raises(UsageError, match=message):
        wrap(None, **settings)[1].ema_state_dict()
