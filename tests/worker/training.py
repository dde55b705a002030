"""Steps on the `model` fixture, and the error that refuses one."""

import pytest
import torch

import shardstep


def backward(model):
    model(torch.ones(2, 100, dtype=model.weight.dtype)).square().mean().backward()


def train(model, optimizer, steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        backward(model)
        optimizer.step()


def refused(pattern):
    return pytest.raises(shardstep.UsageError, match=pattern)
