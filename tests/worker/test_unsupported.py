"""An optimizer or a tensor that the servers cannot step is refused by name."""

import pytest
import torch
from torch import nn, optim

from tests.worker.training import refused


class MySgd(optim.SGD):
    pass


def with_unknown_option(parameters):
    optimizer = optim.SGD(parameters)
    optimizer.defaults["cautious"] = optimizer.param_groups[0]["cautious"] = True
    return optimizer


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (optim.LBFGS, "LBFGS"),
        (MySgd, "MySgd.*no subclass"),
        (lambda p: optim.Adam(p, differentiable=True), "differentiable"),
        (with_unknown_option, "cautious"),
        (lambda p: optim.SGD([*p, torch.ones(3, requires_grad=True)]), r"shape \[3\]"),
        (lambda p: optim.SGD(p, lr=float("nan")), "lr is nan"),
    ],
)
def test_an_unsupported_optimizer_is_refused_by_name_at_construction(wrap, model, make, pattern):
    with refused(pattern):
        wrap(model, make(model.parameters()), step_on="servers")


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda: nn.Linear(2, 2).double(), '"weight" is a float64'),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), '"weight" is a complex64'),
        (lambda: nn.Linear(2, 2).to(torch.float8_e5m2), '"weight" is torch.float8_e5m2'),
        (lambda: nn.Linear(2, 2, device="meta"), '"weight" is on meta'),
        (lambda: nn.LazyLinear(2), '"weight" is lazy'),
    ],
)
def test_an_unsupported_tensor_is_refused_by_name_at_construction(wrap, make, pattern):
    with refused(pattern):
        wrap(make())


def test_a_sparse_gradient_is_refused_by_name(wrap):
    table = nn.Embedding(5, 2)
    with (
        wrap(table),
        refused('"weight".*with sparse=True that the optimizer trains from the start'),
    ):
        table.sparse = True
        table(torch.tensor([1])).sum().backward()
