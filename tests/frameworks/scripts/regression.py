"""The task that the Accelerate and Lightning scripts share."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

MAX_NORM = 0.8


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 1))


def make_loader(examples):
    inputs = torch.randn(examples, 6, generator=torch.Generator().manual_seed(examples))
    return DataLoader(TensorDataset(inputs, inputs[:, :1] * inputs[:, 1:2]), batch_size=4)


def loss_of(model, batch):
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)
