"""What model zoos and frameworks do to a model, its gradients and its optimizer, against DDP.

Each habit is a function of `wrap` that returns what must match.
"""

from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.ao.quantization import FakeQuantize, MovingAveragePerChannelMinMaxObserver
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardstep

HABITS = {}


def habit(function):
    HABITS[function.__name__] = function
    return function


def plain_model():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def adamw(model):
    return optim.AdamW(model.parameters(), lr=0.01)


def train(net, optimizer, steps, parts=1, zero=None):
    for step in steps:
        (zero or optimizer.zero_grad)()
        for part in range(parts):
            data = torch.Generator().manual_seed(100 * step + 10 * part + dist.get_rank())
            inputs = torch.randn(8, 4, generator=data)
            (net(inputs) - inputs.flip(1)).square().mean().backward()
        optimizer.step()


class JoinedBias(nn.Module):
    """As the attention of BEiT. The gradients of the two biases are views of one tensor."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.biases = nn.ParameterList([torch.zeros(1), torch.zeros(3)])

    def forward(self, inputs):
        return nn.functional.linear(inputs, self.weight, torch.cat(list(self.biases)))


@habit
def accumulating_joined_biases(wrap):
    model = JoinedBias()
    train(*wrap(model, adamw(model)), range(5), parts=3)
    return model.state_dict()


@habit
def keeping_gradients_in_one_buffer(wrap):
    model = plain_model()
    parameters = list(model.parameters())
    flat = torch.zeros(sum(p.numel() for p in parameters))
    for parameter, part in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.grad = part.view_as(parameter)
    train(*wrap(model, adamw(model)), range(5), parts=2, zero=flat.zero_)
    return model.state_dict()


def editing_state(edit):
    def run(wrap):
        model = plain_model()
        net, optimizer = wrap(model, adamw(model))
        train(net, optimizer, range(3))
        edit(optimizer, model[0].weight)
        train(net, optimizer, range(3, 6))
        return model.state_dict(), optimizer.state[model[0].weight], len(optimizer.state)

    return run


HABITS |= {
    "clearing_state": editing_state(lambda o, p: o.state.clear()),
    "rebinding_state": editing_state(lambda o, p: setattr(o, "state", defaultdict(dict))),
    "dropping_one_state": editing_state(lambda o, p: o.state.pop(p)),
    "pruning_moments": editing_state(lambda o, p: o.state[p]["exp_avg"].data[0].zero_()),
    "restarting_the_count": editing_state(lambda o, p: o.state[p]["step"].zero_()),
}


def saving_with_dcp(make_optimizer, first_step):
    def run(wrap):
        model = plain_model()
        net, optimizer = wrap(model, make_optimizer(model))
        for step in range(5):
            optimizer.zero_grad()
            if step in (first_step, 3):
                _, state = get_state_dict(net, optimizer)
            if step == 3 and make_optimizer is adamw:
                set_state_dict(net, optimizer, model_state_dict={}, optim_state_dict=state)
            train(net, optimizer, [step])
        assert not isinstance(optimizer, shardstep.DistributedOptimizer) or optimizer.job.step == 5
        return model.state_dict(), optimizer.state_dict()["state"]

    return run


HABITS |= {
    "dcp_while_training": saving_with_dcp(adamw, 1),
    "dcp_before_training": saving_with_dcp(adamw, 0),
    "dcp_without_state": saving_with_dcp(lambda m: optim.SGD(m.parameters(), lr=0.1), 0),
}


class PartlyLocal(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = plain_model()
        self.own = nn.Linear(4, 4, bias=False).requires_grad_(False)
        self.own.weight.mul_(1 + dist.get_rank())
        self.register_buffer("cache", torch.ones(1 + dist.get_rank()))
        self._ddp_params_and_buffers_to_ignore = ["cache", "own.weight"]

    def forward(self, inputs):
        self.cache = torch.arange(len(self.cache) + 1.0).cos()
        return self.body(self.own(inputs)) * self.cache[-1]


@habit
def ignoring_tensors(wrap):
    model = PartlyLocal()
    net, optimizer = wrap(model, adamw(model))
    train(net, optimizer, range(3))
    optimizer.load_state_dict(optimizer.state_dict())
    train(net, optimizer, range(3, 5))
    return model.state_dict()


class Centred(nn.Module):
    """Its buffer comes with the first batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, inputs):
        mean = inputs.detach().mean(0)
        self.centre = mean if self.centre is None else self.centre.lerp(mean, 0.3)
        return inputs - self.centre


@habit
def sizing_buffers_in_the_first_forward(wrap):
    observer = {"observer": MovingAveragePerChannelMinMaxObserver, "ch_axis": 1}
    quantize = FakeQuantize(**observer, qscheme=torch.per_channel_affine)
    model = nn.Sequential(quantize, nn.Linear(4, 4), Centred(), nn.Tanh(), nn.Linear(4, 4))
    train(*wrap(model, optim.SGD(model.parameters(), lr=0.1)), range(5))
    # DDP's other ranks get the buffers only before their next forward.
    return model.state_dict() if dist.get_rank() == 0 else list(model.parameters())


def run_both(name):
    torch.manual_seed(0)
    expected = HABITS[name](lambda m, o: (nn.parallel.DistributedDataParallel(m), o))
    wrapped = []

    def wrap(model, optimizer):
        wrapped.append(shardstep.DistributedOptimizer(model, optimizer))
        return model, wrapped[0]

    torch.manual_seed(0)
    actual = HABITS[name](wrap)
    wrapped[0].close()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", HABITS)
def test_as_under_ddp(ranks, name):
    ranks.run(run_both, name)
