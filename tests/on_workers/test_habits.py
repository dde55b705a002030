"""What server-side stepping refuses simply works here, and what would go wrong is still named."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import shardstep
from tests.parity.backends import Ddp, OnWorkers, assert_all_match, run_case
from tests.parity.cases import STEPS, adam, begin, sgd


def gradients_are_averages_when_backward_returns(run):
    optimizer = begin(run)
    for step in STEPS:
        optimizer.zero_grad()
        run.loss(step).backward()
        for name, parameter in run.model.named_parameters():
            run.observed[f"{name}.grad.{step}"] = parameter.grad.clone()
        optimizer.step()


def edits_of_gradients(run):
    def edit():
        run.model.head.weight.grad.data.mul_(0.5)
        run.model.inner.weight.grad = run.model.inner.weight.grad.tanh()
        run.model.inner.bias.grad = None

    run.train(begin(run), STEPS, before_step=edit)


def edits_of_weights(run):
    def clamp():
        with torch.no_grad():
            run.model.head.weight.clamp_(-0.05, 0.05)
        run.model.inner.weight.data.mul_(0.99)

    run.train(begin(run), STEPS, before_step=clamp, after_step=clamp)


def edits_of_state(run):
    optimizer = begin(run, adam)
    run.train(optimizer, STEPS[:10])
    optimizer.state[run.model.head.weight]["exp_avg"].zero_()
    del optimizer.state[run.model.inner.weight]
    run.train(optimizer, STEPS[10:])


def a_plain_optimizer_beside_it(run):
    model = run.new_net()
    body = [p for name, p in model.named_parameters() if not name.startswith("head")]
    plain = adam(model.head.parameters())
    run.train(run.start(model, sgd(body)), STEPS, plain.step, plain.zero_grad)


def a_step_skipped_after_a_look(run):
    optimizer = begin(run)
    for step in STEPS:
        optimizer.zero_grad()
        run.loss(step).backward()
        if run.model.scale.grad > 0:
            optimizer.step()


def sharpness_aware(run):
    """Two backward passes in each step, with the weights moved in between."""
    optimizer = begin(run)
    for step in STEPS:
        optimizer.zero_grad()
        run.loss(step).backward()
        offsets = [0.05 * parameter.grad for parameter in run.model.parameters()]
        torch._foreach_add_([parameter.data for parameter in run.model.parameters()], offsets)
        optimizer.zero_grad()
        run.loss(step).backward()
        torch._foreach_sub_([parameter.data for parameter in run.model.parameters()], offsets)
        optimizer.step()


def gradient_penalty(run):
    optimizer = begin(run)
    for step in STEPS:
        optimizer.zero_grad()
        inputs = run.inputs[step].clone().requires_grad_()
        outputs = run.net(inputs)
        (slope,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
        (outputs.square().mean() + slope.square().mean()).backward()
        optimizer.step()


def one_layer_in_two_reentrant_segments(run):
    def twice(call, hidden):
        for _ in range(2):
            hidden = checkpoint(call, hidden, use_reentrant=True)
        return hidden

    run.train(begin(run, static_graph=True), STEPS, around_middle=twice)


def a_fused_optimizer_under_the_scaler(run):
    optimizer = begin(run, functools.partial(optim.Adam, fused=True))
    scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    for step in STEPS:
        optimizer.zero_grad()
        scaler.scale(run.loss(step) * (1e38 if (step, run.rank) == (4, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


HABITS = [
    gradients_are_averages_when_backward_returns,
    edits_of_gradients,
    edits_of_weights,
    edits_of_state,
    a_plain_optimizer_beside_it,
    a_step_skipped_after_a_look,
    sharpness_aware,
    gradient_penalty,
    one_layer_in_two_reentrant_segments,
    a_fused_optimizer_under_the_scaler,
]


@pytest.mark.parametrize("habit", HABITS)
def test_it_matches_ddp(ranks, habit):
    expected = ranks.run(run_case, Ddp, habit)[0]
    assert_all_match(ranks.run(run_case, OnWorkers, habit), expected, 1e-5)


def fails_with(error, pattern, script):
    model = nn.Linear(3, 1)
    optimizer = shardstep.DistributedOptimizer(model, optim.NAdam(model.parameters()))

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(3)).backward()
            optimizer.step()

    with pytest.raises(error, match=pattern), optimizer:
        script(model, train)


def drifts(model, train):
    train(10)
    if dist.get_rank() == 1:
        model.bias.data += 1
    train(100)


def one_backward_too_many(model, train):
    if dist.get_rank() == 1:
        model(torch.ones(3)).backward()
    train(3)


def test_replicas_that_drift_apart_are_named(pair):
    pattern = 'at step 100, the ranks have drifted apart: "bias" differs on ranks 0 and 1'
    pair.run(fails_with, shardstep.MismatchError, pattern, drifts)


def test_a_backward_on_one_rank_alone_is_named(pair):
    pattern = r"rank 1 is in backward\(\) where rank 0 called step\(\).*no_sync"
    pair.run(fails_with, shardstep.MismatchError, pattern, one_backward_too_many)


@pytest.fixture
def wrap(servers, request):
    def make(model, make_optimizer=optim.NAdam, **settings):
        place = {"servers": servers, "job": request.node.name, "rank": 0, "world_size": 1}
        stock = make_optimizer(model.parameters())
        return shardstep.DistributedOptimizer(model, stock, **place, **settings)

    return make


@pytest.mark.parametrize(("cls", "place"), [(optim.NAdam, "workers"), (optim.Adam, "servers")])
def test_the_default_is_the_servers_if_they_have_the_optimizer(wrap, cls, place):
    with wrap(nn.Linear(3, 1), cls) as optimizer:
        assert optimizer.job.step_on == place


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"step_on": "servers"}, 'cannot run torch.optim.nadam.NAdam.*step_on="workers"'),
        ({"slots": 2}, 'step_on="workers".*elastic'),
        ({"mode": "async"}, 'step_on="workers".*async'),
        ({"slots": 2, "step_on": "workers", "make_optimizer": optim.Adam}, "elastic"),
        ({"mode": "async", "step_on": "workers", "make_optimizer": optim.Adam}, "async"),
        ({"overlap": True}, 'overlap.*step_on="workers"'),
        ({"step_on": "worker"}, 'step_on.*"worker"'),
    ],
)
def test_settings_that_do_not_go_with_it_are_named(wrap, settings, pattern):
    with pytest.raises(shardstep.UsageError, match=pattern):
        wrap(nn.Linear(3, 1), **settings)


def test_sparse_gradients_are_sent_to_the_backend(wrap):
    with pytest.raises(shardstep.UsageError, match=r'"weight".*sparse.*backend'):
        wrap(nn.Embedding(5, 3, sparse=True))


def test_state_that_is_not_data_is_named_long_before_a_checkpoint(wrap):
    model = nn.Linear(3, 1)
    with pytest.raises(shardstep.UsageError, match="backend"), wrap(model) as optimizer:
        for _ in range(2):
            model(torch.ones(3)).backward()
            optimizer.step()
            optimizer.state[model.bias]["helper"] = object()
        pytest.fail("it went on")
