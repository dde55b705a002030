"""One asynchronous worker against plain local training."""

import copy
import math

import pytest
import torch
from torch import nn, optim

import shardstep

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, lr=0.05, momentum=0.9, weight_decay=0.01, nesterov=True),
    "adam": lambda p: optim.Adam(p, lr=0.003, eps=1e-6, amsgrad=True),
    "adamw": lambda p: optim.AdamW(p, lr=0.003, eps=1e-6),
    "adagrad": lambda p: optim.Adagrad(p, lr=0.02, lr_decay=0.01, eps=1e-6),
    "rmsprop": lambda p: optim.RMSprop(p, lr=0.001, eps=1e-4, momentum=0.5, centered=True),
}
STEPS = 20


def train(model, optimizer, clip=None, scaler=None, parts=1, samples=False):
    is_ours = isinstance(optimizer, shardstep.DistributedOptimizer)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 5, 0.7)
    data = torch.Generator().manual_seed(1)
    norms = []
    for step in range(STEPS):
        optimizer.zero_grad()
        for _ in range(parts):
            inputs = torch.randn(16, 80, generator=data)
            loss = (model(inputs) - inputs[:, :3]).square().mean()
            loss = loss * (16 if samples and is_ours else 1)
            scaler.scale(loss * (math.inf if scaler.is_enabled() and step == 7 else 1)).backward()
        if clip:
            scaler.unscale_(optimizer)
            if is_ours:
                optimizer.clip_grad_norm_(clip)
            else:
                norms.append(nn.utils.clip_grad_norm_(model.parameters(), clip).item())
        scaler.step(optimizer, **({"samples": 16} if samples and is_ours else {}))
        scaler.update()
        scheduler.step()
        if clip and is_ours:
            norms.append(optimizer.job.grad_norm)
    finite_norms = [norm for norm in norms if math.isfinite(norm)]
    return model.state_dict(), optimizer.state_dict()["state"], finite_norms, scaler.get_scale()


def compare(settings, kind, scaled=False, **how):
    torch.manual_seed(0)
    local = nn.Sequential(
        nn.Linear(80, 127, bias=False), nn.BatchNorm1d(127), nn.Tanh(), nn.Linear(127, 3)
    )
    model, first = copy.deepcopy(local), local[0].weight.clone()
    scaling = {"growth_interval": 4, "enabled": scaled}
    stock = OPTIMIZERS[kind](local.parameters())
    expected = train(local, stock, scaler=torch.amp.GradScaler("cpu", **scaling), **how)
    stock = OPTIMIZERS[kind](model.parameters())
    with shardstep.DistributedOptimizer(model, stock, **settings) as optimizer:
        actual = train(model, optimizer, scaler=shardstep.GradScaler("cpu", **scaling), **how)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert (local[0].weight - first).abs().max() > 1e-3
    assert (optimizer.job.step, optimizer.job.staleness) == (STEPS, {0: STEPS})
    return actual[2]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_optimizer(settings, kind):
    compare(settings, kind)


@pytest.mark.parametrize("extra", [{"max_staleness": 0}, {"scale_by_staleness": True}], ids=str)
def test_the_staleness_settings_change_nothing(settings, extra):
    compare(settings | extra, "adamw")


@pytest.mark.parametrize("how", [{}, {"scaled": True}, {"samples": True}, {"parts": 3}], ids=str)
def test_clipping(settings, how):
    assert min(compare(settings, "sgd", clip=0.5, **how)) > 0.5


def test_clipping_on_a_device(settings, monkeypatch):
    monkeypatch.setenv("SHARDSTEP_TEST_DEVICE", "1")
    assert min(compare(settings, "sgd", clip=0.5)) > 0.5


def test_a_grad_scaler(settings):
    compare(settings, "adamw", scaled=True)
