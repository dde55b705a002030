"""One model and its data, trained by stock torch and by Shardstep."""

import contextlib
import math
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardstep

ROWS, DIM, STEPS = 40, 6, 12
# The id that a table has for each row of the stock embedding. Some agree in their low 32 bits.
IDS = torch.tensor([-(2**63), 2**63 - 1, -1, 0, *(n * 2**32 for n in range(-18, 19) if n)])
OPTIMIZERS = {
    "sgd": (optim.SGD, {"lr": 0.5}),
    "adagrad": (optim.Adagrad, {"lr": 0.1, "lr_decay": 0.01, "initial_accumulator_value": 0.01}),
    "sparse_adam": (optim.SparseAdam, {"lr": 0.02, "betas": (0.8, 0.99), "eps": 1e-6}),
}


class Case(NamedTuple):
    on_servers: bool
    optimizer: str
    bag: str | None = None
    clip: float | None = None
    scaled: bool = False
    parts: int = 1
    uneven: bool = False
    fetch: str | None = None


class Net(nn.Module):
    def __init__(self, case, on_servers):
        super().__init__()
        torch.manual_seed(0)
        # SparseAdam takes no dense gradient.
        self.head = nn.Linear(DIM, 2).requires_grad_(case.optimizer != "sparse_adam")
        self.bag, self.ids = case.bag, IDS if on_servers else torch.arange(ROWS)
        mode = {"mode": case.bag} if case.bag else {}
        kind = "EmbeddingBag" if case.bag else "Embedding"
        if on_servers:
            rule = {"optimizer": case.optimizer, **OPTIMIZERS[case.optimizer][1]}
            self.rows = getattr(shardstep, kind)("rows", DIM, **mode, **rule)
        else:
            self.rows = getattr(nn, kind)(ROWS, DIM, sparse=True, **mode)

    def forward(self, places):
        ids = self.ids[places]
        if self.bag is None:
            vectors = self.rows(ids)
        else:
            offsets = torch.tensor([0, 0, len(ids) // 2])  # The first bag is empty.
            weights = 1 + places / ROWS if self.bag == "sum" else None
            vectors = self.rows(ids, offsets, weights)
        return (self.head(vectors).tanh() - 0.5).square().sum() / 16

    @torch.no_grad()
    def weights(self):
        rows = self.rows(self.ids[:, None] if self.bag else self.ids)
        return {"rows": rows, "head": self.head.weight.clone(), "bias": self.head.bias.clone()}


def batch(step, rank, part=0):
    """Ids repeat within and across ranks. The last rows are never used."""
    if step == 5 or (step, rank) in ((2, 0), (3, 1)):
        return torch.zeros(0, dtype=torch.int64)
    if step == 4:  # One row, so that all shards but one get none.
        return torch.full((3,), 7)
    generator = torch.Generator().manual_seed(100 * step + 10 * rank + part)
    return (torch.rand(12, generator=generator) ** 2 * (ROWS - 3)).long()


def _steps_of(case, rank):
    return STEPS - 3 * rank if case.uneven else STEPS


def _backward(case, model, scaler, step, rank, no_sync):
    for part in range(case.parts):
        places = batch(step, rank, part)[: None if step < _steps_of(case, rank) else 0]
        with no_sync() if part == 0 and case.parts > 1 else contextlib.nullcontext():
            overflows = case.scaled and (step, rank) == (7, 0)
            scaler.scale(model(places) * (math.inf if overflows else 1)).backward()


def _clip(parameters, max_norm):
    """As clip_grad_norm_, which takes no sparse gradient."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    norm = torch.cat([gradient.to_dense().flatten() for gradient in gradients]).norm().item()
    for gradient in gradients:
        gradient.mul_(min(1, max_norm / (norm + 1e-6)))
    return norm


def _stock_optimizer(case, model):
    cls, rule = OPTIMIZERS[case.optimizer]
    trained = [p for p in model.parameters() if p.requires_grad]
    return cls(trained, **rule) if trained else None


def with_torch(case, first_rows, distributed):
    rank = dist.get_rank() if distributed else 0
    model = Net(case, on_servers=False)
    model.rows.weight.data.copy_(first_rows)
    optimizer = _stock_optimizer(case, model)
    wrapped = DistributedDataParallel(model) if distributed else model
    no_sync = wrapped.no_sync if distributed else contextlib.nullcontext
    scaler = torch.amp.GradScaler("cpu", enabled=case.scaled, growth_interval=3)
    norms = []
    for step in range(STEPS):
        optimizer.zero_grad()
        _backward(case, wrapped, scaler, step, rank, no_sync)
        if case.clip:
            scaler.unscale_(optimizer)
            norms.append(_clip(model.parameters(), case.clip))
        scaler.step(optimizer)
        scaler.update()
    outcome = {"norms": [n for n in norms if math.isfinite(n)], "scale": scaler.get_scale()}
    return model.weights() | outcome, optimizer.state_dict()["state"]


def with_shardstep(case, **settings):
    model = Net(case, case.on_servers)
    stock = _stock_optimizer(case, model)
    scaler = shardstep.GradScaler("cpu", enabled=case.scaled, growth_interval=3)
    with shardstep.DistributedOptimizer(model, stock, **settings) as optimizer:
        rank, first_rows, norms = optimizer.job.rank, model.weights()["rows"], []
        for step in range(_steps_of(case, rank)):
            optimizer.zero_grad()
            # Only some of the ids, so that the forward has to ask for the rest.
            if case.fetch == "now":
                optimizer.fetch_rows({model.rows: IDS[batch(step, rank)[:8]]})
            _backward(case, model, scaler, step, rank, optimizer.no_sync)
            if case.fetch == "ahead":
                optimizer.prefetch_rows({model.rows: IDS[batch(step + 1, rank)[:8]]})
            if case.clip:
                scaler.unscale_(optimizer)
                optimizer.clip_grad_norm_(case.clip)
            scaler.step(optimizer)
            scaler.update()
            if case.clip and not optimizer.job.skipped:
                norms.append(optimizer.job.grad_norm)
        optimizer.job.join()
        outcome = model.weights() | {"norms": norms, "scale": scaler.get_scale()}
        return first_rows, outcome, optimizer.state_dict()["state"]


def compare(case, distributed=True, **settings):
    first_rows, actual, state = with_shardstep(case, **settings)
    expected, expected_state = with_torch(case, first_rows, distributed)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    if not case.on_servers:
        torch.testing.assert_close(state, expected_state, rtol=0, atol=1e-5)
    assert (actual["rows"] - first_rows).abs().max() > 1e-3
    assert torch.equal(actual["rows"][-3:], first_rows[-3:])
    assert not case.clip or max(actual["norms"]) > case.clip
    if distributed:
        alone, _ = with_torch(case, first_rows, distributed=False)
        assert (alone["rows"] - actual["rows"]).abs().max() > 1e-3
    return actual["rows"]
