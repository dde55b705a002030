"""The model and the batches of the parity cases. net.h has the same model in C++."""

import torch
from torch import nn

BATCHES = 60
CHUNK_BYTES = 16384
"""Small enough that the model has both cut tensors and packed ones."""


class Net(nn.Module):
    """A little of everything: BatchNorm, a tied weight, a scalar, an empty tensor, a branch.

    There is no bias before the BatchNorm. Its gradient would be rounding noise, which Adam turns
    into full steps that differ with the order of summation.
    """

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.nothing = nn.Parameter(torch.zeros(0, 3))
        self.conv = nn.Conv2d(2, 4, 3, bias=False)
        self.norm = nn.BatchNorm2d(4)
        self.inner = nn.Linear(64, 72)
        self.first = nn.Linear(72, 72)
        self.second = nn.Linear(72, 72)
        self.second.weight = self.first.weight
        self.branch = nn.Linear(72, 72)
        self.head = nn.Linear(72, 3)
        self.register_buffer("positives", torch.tensor(seed), persistent=False)

    def forward(self, inputs, use_branch=True, around_middle=lambda call, x: call(x)):
        self.positives += (inputs > 0).sum()
        hidden = self.inner(self.norm(self.conv(inputs)).tanh().flatten(1)).tanh()
        hidden = around_middle(lambda x: self.second(self.first(x).tanh()).tanh(), hidden)
        if use_branch:
            hidden = hidden + self.branch(hidden).tanh()
        return self.head(hidden) * self.scale + self.nothing.sum()


def batches(rank):
    """Inputs and targets, BATCHES batches of 8."""
    generator = torch.Generator().manual_seed(100 + rank)
    inputs = torch.randn(BATCHES, 8, 2, 6, 6, generator=generator)
    return inputs, torch.randn(BATCHES, 8, 3, generator=generator)
