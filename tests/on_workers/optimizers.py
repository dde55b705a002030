"""Every dense optimizer of torch.optim and some from elsewhere, and a loop that suits them all."""

import functools

import torch.distributed as dist
from lion_pytorch import Lion
from schedulefree import AdamWScheduleFree
from torch import optim


def muon_beside_adamw(parameters):
    parameters = list(parameters)
    is_matrix = [p.dim() == 2 and p.numel() > 0 for p in parameters]
    matrices = [p for p, yes in zip(parameters, is_matrix, strict=True) if yes]
    others = [p for p, yes in zip(parameters, is_matrix, strict=True) if not yes]
    return [optim.Muon(matrices), optim.AdamW(others)]


def schedule_free(parameters):
    optimizer = AdamWScheduleFree(parameters, warmup_steps=4)
    optimizer.train()
    return optimizer


OPTIMIZERS = {
    name: cls
    for name, cls in vars(optim).items()
    if isinstance(cls, type) and issubclass(cls, optim.Optimizer)
    if name not in ("Optimizer", "SparseAdam")
} | {
    "Adafactor": lambda parameters: optim.Adafactor(p for p in parameters if p.numel() > 0),
    "ASGD": functools.partial(optim.ASGD, t0=3),
    "LBFGS": functools.partial(optim.LBFGS, lr=0.1, max_iter=2, history_size=3),
    "Muon": muon_beside_adamw,
    "SGD": functools.partial(optim.SGD, lr=0.05, momentum=0.9),
    "Lion": Lion,
    "schedule-free": schedule_free,
}
AMPLIFYING = {"Adagrad", "LBFGS", "Lion", "Muon", "RMSprop", "Rprop"}
"""They take a sign, round to bfloat16 or divide by what may be nearly 0."""


def take_step(optimizers, compute_loss):
    def closure():
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return mean(loss)

    optimizers[0].step(closure)
    for optimizer in optimizers[1:]:
        optimizer.step()


def mean(loss):
    """LBFGS decides by the loss, so every rank must see the same."""
    total = loss.detach().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()
