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

    def loss(self, model, device):
        inputs, targets = torch.randn(2, self.batch, self.width, device=device)
        return nn.functional.mse_loss(model(inputs), targets)

    def parameter_bytes(self):
        return 4 * self.layers * (self.width + 1) * self.width


class SideBySide(Workload):
    """Layers that are summed. In a chain this long the gradients would be subnormal, and slow."""

    def model(self):
        return _Sum(nn.Linear(self.width, self.width) for _ in range(self.layers))


class _Sum(nn.ModuleList):
    def forward(self, inputs):
        return sum(layer(inputs) for layer in self)


class _Bottleneck(nn.Module):
    def __init__(self, before, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            _convolution(before, width, 1),
            nn.ReLU(),
            _convolution(width, width, 3, stride),
            nn.ReLU(),
            _convolution(width, 4 * width, 1),
        )
        same = before == 4 * width
        self.shortcut = nn.Identity() if same else _convolution(before, 4 * width, 1, stride)

    def forward(self, inputs):
        return (self.body(inputs) + self.shortcut(inputs)).relu()


def _convolution(before, after, size, stride=1):
    convolution = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class ResNet50(NamedTuple):
    batch: int

    def model(self):
        layers, channels = [_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for block in range(blocks):
                layers.append(_Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
                channels = 4 * width
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))

    def loss(self, model, device):
        images = torch.randn(self.batch, 3, 224, 224, device=device)
        labels = torch.randint(1000, (self.batch,), device=device)
        return nn.functional.cross_entropy(model(images), labels)


class Gpt2(NamedTuple):
    """The layers and sizes of GPT-2 small, without positions or a causal mask."""

    batch: int
    context: int

    def model(self):
        tokens, head = nn.Embedding(50257, 768), nn.Linear(768, 50257, bias=False)
        tokens.weight = head.weight
        settings = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = [nn.TransformerEncoderLayer(768, 12, 3072, **settings) for _ in range(12)]
        return nn.Sequential(tokens, *blocks, nn.LayerNorm(768), head)

    def loss(self, model, device):
        inputs, targets = torch.randint(50257, (2, self.batch, self.context), device=device)
        return nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


WORKLOADS = {
    "resnet-50": ResNet50(batch=64),
    "gpt-2": Gpt2(batch=8, context=512),
    "dense": Workload(layers=6, width=2048),
    "many-tensors": SideBySide(layers=500, width=16),
}
