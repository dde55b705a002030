"""The updates of table rows against torch.optim, on the same sparse gradients."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import optim

from tests.processes import BIN, Process

STEPS = 100
ROWS = 24


class RowwiseAdagrad(optim.Adagrad):
    """torch has none. This is Adagrad with each row's mean squared gradient, as in FBGEMM."""

    def __init__(self, params, **settings):
        super().__init__(params, **settings)
        for state in self.state.values():
            state["sum"] = state["sum"][:, :1].clone()

    def step(self):
        (group,) = self.param_groups
        (weights,) = group["params"]
        state = self.state[weights]
        ids, gradients = weights.grad.indices()[0], weights.grad.values()
        rate = group["lr"] / (1 + state["step"].item() * group["lr_decay"])
        state["step"] += 1
        state["sum"][ids] += gradients.square().mean(1, keepdim=True)
        direction = gradients / (state["sum"][ids].sqrt() + group["eps"])
        weights[ids] += direction * (rate if group["maximize"] else -rate)


ADAGRAD_OPTIONS = {"lr_decay": 0.05, "initial_accumulator_value": 0.5, "eps": 1e-3}
SETTINGS = [
    (optim.SGD, {}),
    (optim.SGD, {"maximize": True}),
    (optim.Adagrad, {}),
    (optim.Adagrad, ADAGRAD_OPTIONS | {"maximize": True}),
    (RowwiseAdagrad, {}),
    (RowwiseAdagrad, ADAGRAD_OPTIONS | {"maximize": True}),
    (optim.SparseAdam, {}),
    (optim.SparseAdam, {"betas": (0.3, 0.9), "eps": 1e-3, "maximize": True}),
]


@pytest.mark.parametrize(
    ("kind", "settings"), SETTINGS, ids=lambda value: getattr(value, "__name__", str(value))
)
@pytest.mark.parametrize("dim", [1, 64 + 15])
def test_rows_match_torch_with_the_same_bits_on_every_target_and_on_disk(
    kind, settings, dim, tmp_path
):
    torch.manual_seed(dim)
    weights = torch.randn(ROWS, dim)
    optimizer = kind([weights], **settings)
    group = optimizer.param_groups[0]

    def stored_rows():
        names = {optim.SGD: [], optim.SparseAdam: ["exp_avg", "exp_avg_sq"]}.get(kind, ["sum"])
        state = optimizer.state.get(weights, {})
        return torch.cat([weights, *(state.get(n, torch.zeros(ROWS, dim)) for n in names)], 1)

    given = {
        "rows": stored_rows(),
        "gradients": torch.randn(STEPS, ROWS, dim),
        "touched": torch.rand(STEPS, ROWS) < torch.linspace(0, 1, ROWS),
    }
    given["touched"][::9] = False
    for step in range(STEPS):
        group["lr"] = 1e-2 * (1 + step % 7)
        named = group | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
        for name, value in named.items():
            if isinstance(value, int | float):
                given.setdefault(name, torch.zeros(STEPS, dtype=torch.float64))[step] = value
        weights.grad = (given["gradients"][step] * given["touched"][step, :, None]).to_sparse(1)
        optimizer.step()

    save_file(given, tmp_path / "in")
    paths = (tmp_path / name for name in ("in", "out", "scratch"))
    Process(BIN / "row-driver", kind.__name__, *paths).succeeds()
    first, *others = load_file(tmp_path / "out").values()
    assert len(others) >= 3, "only one target ran"
    torch.testing.assert_close(first, stored_rows(), atol=1e-6, rtol=1e-6)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)
