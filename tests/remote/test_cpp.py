"""The two front ends call each other. cpp_ends.cc has both ends in C++."""

import re
import threading

import pytest
import torch
from torch import nn

import shardstep
from tests.processes import BIN


def waves(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        parameter.data = torch.arange(parameter.numel()).add(1).sin().view_as(parameter)
    return layer


def scale(x, factor):
    if isinstance(factor, str):
        raise ValueError(factor)
    return x * factor, "done"


def make_layer():
    layer = nn.Sequential(nn.BatchNorm1d(3), waves(3, 2))
    return layer, torch.optim.SGD(layer.parameters(), 0.05, momentum=0.9)


def serve_both():
    function = threading.Thread(target=shardstep.serve, args=("scale", scale))
    function.start()
    shardstep.serve("layer", *make_layer())
    function.join()


X = torch.arange(8).cos().view(4, 2)


def train(model, scale, optimizers):
    for _ in range(5):
        model.zero_grad()
        loss = scale(model(X), 0.5)[0].square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        yield loss.item()
    yield model.eval()(X).sum().item()


def call_both():
    layer, scale = shardstep.RemoteModule("layer"), shardstep.RemoteModule("scale")
    model = nn.Sequential(waves(2, 3), layer)
    with shardstep.DistributedOptimizer(model, torch.optim.SGD(model.parameters(), 0.01)) as ours:
        for figure in [*train(model, scale, [ours]), layer.gradients()["1.bias"].sum().item()]:
            print("figure", figure)
    with pytest.raises(shardstep.RemoteError) as caught:
        scale(X, "no number")
    print(caught.value)


@pytest.mark.parametrize(
    ("serving", "calling"), [("c++", "c++"), ("c++", "python"), ("python", "c++")]
)
def test_either_front_end_trains_the_others_module(host, place, serving, calling):
    def start(language, end, function):
        if language == "python":
            return place.start(function)
        return host.start(BIN / "modes-worker", end, **place.variables())

    served, caller = start(serving, "serve", serve_both), start(calling, "call", call_both)
    layer, layer_optimizer = make_layer()
    first = waves(2, 3)
    optimizers = [torch.optim.SGD(first.parameters(), 0.01), layer_optimizer]
    expected = [*train(nn.Sequential(first, layer), scale, optimizers), layer[1].bias.grad.sum()]

    output = caller.succeeds()
    figures = [float(figure) for figure in re.findall(r"figure (\S+)", output)]
    assert figures == pytest.approx([float(figure) for figure in expected], abs=1e-5)
    assert re.search(r'remote module "scale": .*no number', output)
    served.succeeds()
