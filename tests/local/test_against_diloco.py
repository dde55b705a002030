"""Local steps give what DiLoCo gives."""

import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardstep
from tests.local.diloco import DiLoCo
from tests.processes import BIN

PLAIN = {"local_steps": 5, "outer_lr": 0.7, "outer_momentum": 0.9, "fragments": 1, "delay": 0}
STREAMING = PLAIN | {"local_steps": 7, "outer_lr": 0.4, "fragments": 3, "delay": 1}
PATIENT = {"mode": "local", "grace": 600, "chunk_bytes": 16384}
OPTIMIZERS = {
    "AdamW": lambda parameters: optim.AdamW(parameters, lr=3e-3, eps=1e-3),
    "NAdam": lambda parameters: optim.NAdam(parameters, lr=3e-3, eps=1e-3),
}


def make_model(norm=True):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(96) if norm else nn.LayerNorm(96)
    layers = [nn.Linear(8, 96), nn.Tanh(), nn.Linear(96, 96, bias=False), middle, nn.Tanh()]
    model = nn.Sequential(*layers, nn.Linear(96, 64), nn.Tanh(), nn.Linear(64, 1))
    model[0].bias.requires_grad_(False)
    return model


def train(model, optimizer, steps, after_step=lambda: None):
    """The model's state after each step."""
    generator, states = torch.Generator().manual_seed(dist.get_rank()), []
    for _ in range(steps):
        inputs = torch.randn(16, 8, generator=generator)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs[:, :1] * inputs[:, 1:2]).backward()
        if isinstance(optimizer, shardstep.DistributedOptimizer):
            optimizer.clip_grad_norm_(1.0)
        else:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        after_step()
        states.append(state_of(model))
    return states


def state_of(model):
    return [tensor.clone() for tensor in model.state_dict().values()]


def by_shardstep(settings, steps, kind="AdamW", wrap=lambda model: model, norm=True, **options):
    model = wrap(make_model(norm))
    stock = OPTIMIZERS[kind](model.parameters())
    with shardstep.DistributedOptimizer(model, stock, **PATIENT | settings | options) as optimizer:
        states = train(model, optimizer, steps)
    assert optimizer.job.step == steps
    return [*states, state_of(model)]


def by_diloco(settings, steps, kind="AdamW", wrap=lambda model: model, norm=True):
    model = wrap(make_model(norm))
    diloco = DiLoCo(model, **settings)
    states = train(model, OPTIMIZERS[kind](model.parameters()), steps, diloco.step)
    diloco.close()
    return [*states, state_of(model)]


def compare(ranks, ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    assert not torch.equal(ours[0][0][0], ours[-1][0][0])  # The ranks did go their own ways.
    torch.testing.assert_close(
        [each[-1] for each in ours], [ours[0][-1]] * ranks.size, atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("settings", "steps", "kind"),
    [
        pytest.param(PLAIN, 30, "AdamW", id="plain"),
        pytest.param(PLAIN, 13, "NAdam", id="plain, closed between rounds"),
        pytest.param(PLAIN | {"outer_lr": 1.0, "outer_momentum": 0.0}, 10, "AdamW", id="averaging"),
        pytest.param(PLAIN | {"delay": 5}, 20, "AdamW", id="a whole period's delay"),
        pytest.param(STREAMING, 28, "AdamW", id="streaming"),
        pytest.param(STREAMING | {"delay": 0}, 18, "NAdam", id="fragments without delay"),
        pytest.param(STREAMING | {"fragments": 7}, 23, "AdamW", id="empty fragments"),
    ],
)
def test_every_step_is_within_1e_5(ranks, settings, steps, kind):
    compare(
        ranks,
        ranks.run(by_shardstep, settings, steps, kind),
        ranks.run(by_diloco, settings, steps, kind),
    )


def in_islands(function):
    """Ranks 0 and 1 are one island, and rank 2 another. So the first has twice the weight."""
    groups = [dist.new_group([0, 1]), dist.new_group([2])]
    island = dist.get_rank() // 2
    place = {"rank": island, "world_size": 2} if function is by_shardstep else {}

    def wrap(model):
        return DistributedDataParallel(model, process_group=groups[island])

    return function(STREAMING, 24, wrap=wrap, norm=False, **place)


def test_an_island_is_one_worker_that_counts_for_all_its_ranks(rank_groups):
    ranks = rank_groups[3]
    ours = ranks.run(in_islands, by_shardstep)
    compare(ranks, ours, ranks.run(in_islands, by_diloco))
    torch.testing.assert_close(ours[0], ours[1], atol=0, rtol=0)


def fail_as_an_island():
    model = DistributedDataParallel(make_model())
    with pytest.raises(shardstep.DataError, match="no checkpoint"):
        shardstep.DistributedOptimizer(
            model, optim.SGD(model.parameters()), mode="local", resume="must"
        )


def test_every_rank_of_an_island_gets_the_first_one_s_error(pair):
    pair.run(fail_as_an_island)


def with_options(options):
    os.environ.update({f"SHARDSTEP_{name}": value for name, value in options.items()})
    try:
        return by_shardstep(STREAMING, 28)[-1]
    finally:
        for name in options:
            del os.environ[f"SHARDSTEP_{name}"]


@pytest.mark.parametrize(("wire", "most"), [("bf16", 0.1), ("int8", 0.02), ("int4", 0.25)])
def test_few_bits_leave_all_workers_the_same_weights_near_the_exact_ones(pair, wire, most):
    def flat(state):
        return torch.cat([tensor.flatten() for tensor in state[:3]])

    start, *_, exact = map(flat, pair.run(by_diloco, STREAMING, 28)[0])
    first, second = pair.run(with_options, {"WIRE": wire})
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert 0 < (flat(first) - exact).norm() < most * (exact - start).norm()
    for options in ({"SHARED_MEMORY": "0"}, {"TEST_DEVICE": "1"}):
        torch.testing.assert_close(
            pair.run(with_options, {"WIRE": wire} | options)[0], first, atol=0, rtol=0
        )


def as_in_cpp():
    """tests/worker/modes_worker.cc has the same."""
    layer = nn.Linear(4, 3)
    for parameter in layer.parameters():
        parameter.data = torch.arange(parameter.numel()).sin().view_as(parameter)
    diloco, inner = DiLoCo(layer, **STREAMING), optim.AdamW(layer.parameters(), lr=0.01)
    for _ in range(20):
        inner.zero_grad()
        inputs = (torch.arange(32) * (dist.get_rank() + 2)).cos().view(8, 4)
        layer(inputs).tanh().sub(0.5).square().mean().backward()
        inner.step()
        diloco.step()
    diloco.close()
    return dict(layer.state_dict())


def test_the_cpp_front_end(host, pair, tmp_path):
    variables = {
        f"SHARDSTEP_{name.upper()}": value for name, value in (STREAMING | PATIENT).items()
    }
    command = (BIN / "modes-worker", "adamw", 20, tmp_path / "out")
    for worker in host.workers(2, *command, SHARDSTEP_SERVERS=host.cluster(2), **variables):
        worker.succeeds()
    torch.testing.assert_close(
        load_file(tmp_path / "out"), pair.run(as_in_cpp)[0], atol=1e-5, rtol=0
    )
