"""The models that the benchmarks train. dense_worker.cc has the first in C++."""

from typing import NamedTuple

import torch
from torch import nn


class Workload(NamedTuple):
    layers: int
    width: int
    batch: int = 8

    def model(self):
        torch.manual_seed(0)
        pairs = [(nn.Linear(self.width, self.width), nn.ReLU()) for _ in range(self.layers)]
        return nn.Sequential(*(module for pair in pairs for module in pair))

    def loss(self, model):
        shape = (self.batch, self.width)
        return nn.functional.mse_loss(model(torch.randn(shape)), torch.randn(shape))

    def parameter_bytes(self):
        return 4 * self.layers * (self.width + 1) * self.width


class SideBySide(Workload):
    """Layers that are summed. In a chain this long the gradients would be subnormal, and slow."""

    def model(self):
        return _Sum(nn.Linear(self.width, self.width) for _ in range(self.layers))


class _Sum(nn.ModuleList):
    def forward(self, inputs):
        return sum(layer(inputs) for layer in self)


WORKLOADS = {
    "dense": Workload(layers=6, width=2048),
    "many-tensors": SideBySide(layers=500, width=16),
}
