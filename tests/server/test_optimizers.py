"""The fused kernels against torch.optim, on the same gradients."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import optim

import shardstep
from tests.processes import BIN, Process

STEPS = 100
SETTINGS = [
    (optim.SGD, {}),
    (optim.SGD, {"momentum": 0.9}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1, "maximize": True}),
    (optim.Adam, {}),
    (optim.Adam, {"betas": (0.3, 0.9), "eps": 1e-3}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    (optim.Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.AdamW, {}),
    (optim.AdamW, {"amsgrad": True, "weight_decay": 0.3, "maximize": True}),
    (optim.Adagrad, {}),
    (optim.Adagrad, {"lr_decay": 0.05, "initial_accumulator_value": 0.5, "eps": 1e-3}),
    (optim.Adagrad, {"weight_decay": 0.1, "maximize": True}),
    (optim.RMSprop, {}),
    (optim.RMSprop, {"centered": True, "alpha": 0.9}),
    (optim.RMSprop, {"momentum": 0.7, "weight_decay": 0.1}),
    (optim.RMSprop, {"centered": True, "momentum": 0.7, "maximize": True, "eps": 1e-3}),
]
every_setting = pytest.mark.parametrize(
    ("kind", "settings"), SETTINGS, ids=lambda value: getattr(value, "__name__", str(value))
)


def assert_within_a_millionth(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6)


def vary(group, step):
    """As a one-cycle schedule does."""
    group["lr"] = 1e-3 * (1 + step % 7)
    if group.get("momentum"):
        group["momentum"] += 0.01 if step % 2 else -0.01
    if "betas" in group:
        group["betas"] = (group["betas"][0] + (0.01 if step % 2 else -0.01), group["betas"][1])


@every_setting
@pytest.mark.parametrize("size", [1, 15, 17, 4096 + 67])
def test_every_highway_target_matches_torch_and_gives_the_same_bits(kind, settings, size, tmp_path):
    torch.manual_seed(size)
    weights = torch.randn(size)
    given = {"weights": weights.clone(), "gradients": torch.randn(STEPS, 2, size)}
    optimizer = kind([weights], **settings)
    group = optimizer.param_groups[0]
    for step in range(STEPS):
        vary(group, step)
        named = group | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        for name, value in named.items():
            if isinstance(value, int | float):
                given.setdefault(name, torch.zeros(STEPS, dtype=torch.float64))[step] = value
        weights.grad = (given["gradients"][step] / 2).sum(0)
        optimizer.step()
    expected = {k: v for k, v in optimizer.state[weights].items() if k != "step"}
    expected["weights"] = weights

    save_file(given, tmp_path / "in")
    Process(BIN / "kernel-driver", kind.__name__, tmp_path / "in", tmp_path / "out").succeeds()
    by_target = {}
    for key, value in load_file(tmp_path / "out").items():
        target, name = key.split("/")
        by_target.setdefault(target, {})[name] = value
    first, *others = by_target.values()
    assert others, "only one target ran"
    assert_within_a_millionth(first, expected)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)


@every_setting
def test_real_servers_match_torch_with_groups_and_missing_gradients(kind, settings, servers):
    def train(wrap):
        torch.manual_seed(0)
        model = torch.nn.ParameterList(torch.randn(n) for n in (1, 7, 4095, 4096, 4097, 20011))
        groups = [{"params": list(model)[::2]}, {"params": list(model)[1::2], "weight_decay": 0.02}]
        optimizer = wrap(model, kind(groups, **settings))
        for step in range(STEPS):
            vary(optimizer.param_groups[0], step)
            for index, parameter in enumerate(model):
                parameter.grad = torch.randn_like(parameter) if (step + index) % 5 else None
            optimizer.step()
        return optimizer, (model.state_dict(), optimizer.state_dict()["state"])

    place = {"servers": servers, "rank": 0, "world_size": 1, "chunk_bytes": 16384}
    place["job"] = f"{kind.__name__} {settings}"
    optimizer, actual = train(lambda *pair: shardstep.DistributedOptimizer(*pair, **place))
    optimizer.close()
    assert_within_a_millionth(actual, train(lambda _, stock: stock)[1])
