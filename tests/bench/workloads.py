"""The models that the benchmarks train. dense_worker.cc has the first in C++."""

import itertools
import time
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


class Sleeping(Workload):
    """Each layer's sleep stands for a GPU's work: 50 ms in forward and 100 ms in backward."""

    def model(self):
        model = super().model()
        for layer in model[::2]:
            layer.register_forward_hook(_sleep_both_ways)
        return model


def _sleep_both_ways(layer, inputs, output):
    time.sleep(0.05)
    output.register_hook(lambda gradient: time.sleep(0.1))


class SideBySide(Workload):
    """Layers that are summed. In a chain this long the gradients would be subnormal, and slow."""

    def model(self):
        return _Sum(nn.Linear(self.width, self.width) for _ in range(self.layers))


class Chains(NamedTuple):
    """Several models of one workload, summed: that many times its compute and its tensors."""

    chain: Workload
    count: int

    def model(self):
        return _Sum(self.chain.model() for _ in range(self.count))

    def loss(self, model, device):
        return self.chain.loss(model, device)

    def parameter_bytes(self):
        return self.count * self.chain.parameter_bytes()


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


class _BasicBlock(nn.Module):
    def __init__(self, before, width):
        super().__init__()
        stride = width // before
        self.body = nn.Sequential(
            _convolution(before, width, 3, stride), nn.ReLU(), _convolution(width, width, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(before, width, 1, stride)

    def forward(self, inputs):
        return (self.body(inputs) + self.shortcut(inputs)).relu()


class ResNet18(NamedTuple):
    batch: int
    side: int

    def model(self):
        torch.manual_seed(0)
        stem = (_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
        blocks = itertools.starmap(_BasicBlock, itertools.pairwise(widths))
        head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
        return nn.Sequential(*stem, *blocks, *head)

    def loss(self, model, device):
        images = torch.randn(self.batch, 3, self.side, self.side, device=device)
        labels = torch.randint(1000, (self.batch,), device=device)
        return nn.functional.cross_entropy(model(images), labels)


class _CausalBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        heads = self.project(hidden).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class _TokensAndPositions(nn.Module):
    def __init__(self, vocabulary, context, width):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))

    def forward(self, ids):
        return nn.functional.embedding(ids, self.tokens) + self.positions


class SmallGpt(NamedTuple):
    batch: int
    context: int = 128
    layers: int = 4
    width: int = 256
    vocabulary: int = 4096

    def model(self, seed=0):
        torch.manual_seed(seed)
        embedding = _TokensAndPositions(self.vocabulary, self.context, self.width)
        blocks = (_CausalBlock(self.width) for _ in range(self.layers))
        head = nn.Linear(self.width, self.vocabulary, bias=False)
        head.weight = embedding.tokens
        return nn.Sequential(embedding, *blocks, nn.LayerNorm(self.width), head)

    def loss(self, model, device):
        shape = (2, self.batch, self.context)
        inputs, targets = torch.randint(self.vocabulary, shape, device=device)
        return nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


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


_DENSE = Workload(layers=6, width=2048)
WORKLOADS = {
    "resnet-50": ResNet50(batch=64),
    "gpt-2": Gpt2(batch=8, context=512),
    "resnet-18": ResNet18(batch=16, side=64),
    "gpt": SmallGpt(batch=6),
    "dense": _DENSE,
    "ten-dense": Chains(_DENSE, count=10),
    "links": Workload(layers=6, width=1024),
    "links-sleeping": Sleeping(layers=6, width=1024),
    "latency": Workload(layers=4, width=50),
    "many-tensors": SideBySide(layers=500, width=16),
}
