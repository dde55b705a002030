"""A worker whose weights record which pushes were applied, how often and in what order."""

import contextlib
import math

import torch
import torch.distributed as dist
from torch import nn, optim

import shardstep

PUSHES = 256
FADING = 0.99
IDS = torch.arange(16)
TABLE_IDS = (IDS - 8) * 10**17


class Tally(nn.Module):
    """Each push adds one to every count, and to its own entry of `marks`, which then fades."""

    def __init__(self, dim=64, **settings):
        super().__init__()
        self.marks = nn.Parameter(torch.zeros(PUSHES))
        self.dense = nn.Parameter(torch.zeros(20_000))
        self.sparse = nn.Embedding.from_pretrained(torch.zeros(16, 64), freeze=False, sparse=True)
        self.table = shardstep.Embedding("table", dim, optimizer="sgd", lr=1, init_std=0)
        groups = [
            {"params": [self.dense, self.sparse.weight]},
            {"params": [self.marks], "weight_decay": 1 - FADING},
        ]
        self.optimizer = shardstep.DistributedOptimizer(self, optim.SGD(groups, lr=1), **settings)
        self.job = self.optimizer.job

    def push(self, number=0):
        """Returns how many different pushes the weights had had when they were used."""
        seen = int(self.marks.count_nonzero())
        self.optimizer.zero_grad()
        counts = (self.marks[number], self.dense, self.sparse(IDS), self.table(TABLE_IDS))
        (-sum(count.sum() for count in counts)).backward()
        self.optimizer.step()
        return seen

    @torch.no_grad()
    def counts(self):
        """The different values among the dense, the sparse and the table's counts."""
        tensors = (self.dense, self.sparse.weight, self.table(TABLE_IDS))
        return [tensor.unique().tolist() for tensor in tensors]

    def places(self):
        """For each push that was applied, how many were applied before it."""
        marks = {number: mark for number, mark in enumerate(self.marks.tolist()) if mark}
        return {n: len(marks) - 1 - round(math.log(mark, FADING)) for n, mark in marks.items()}


@contextlib.contextmanager
def rank_1_after_rank_0():
    """Within it, rank 1 of a pair begins only when rank 0 has finished."""
    if dist.get_rank() == 1:
        dist.barrier()
    yield dist.get_rank()
    if dist.get_rank() == 0:
        dist.barrier()
