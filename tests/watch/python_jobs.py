"""Workers for the kinds of job that shardstep-worker does not run. Each goes on until killed."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn, optim

import shardstep

STEP_SECONDS = 0.02
"""A pause in each step, which leaves the processor to the browser."""


def _train(model, inputs, pause=STEP_SECONDS, **settings):
    stock = optim.SGD(model.parameters(), lr=0.001)
    with shardstep.DistributedOptimizer(model, stock, **settings) as optimizer:
        while True:
            time.sleep(pause)
            optimizer.zero_grad()
            model(inputs).square().mean().backward()
            optimizer.step()


def train_linear(**settings):
    _train(nn.Linear(4, 4), torch.ones(4), **settings)


def train_with_a_slow_rank():
    train_linear(pause=0.3 if os.environ["RANK"] == "1" else STEP_SECONDS)


def train_table():
    _train(nn.Sequential(shardstep.Embedding("users", 4), nn.Linear(4, 4)), torch.arange(8))


def call_encoder():
    _train(nn.Sequential(shardstep.RemoteModule("encoder"), nn.Linear(4, 4)), torch.ones(4))


def serve_encoder():
    encoder = nn.Linear(4, 4)
    shardstep.serve("encoder", encoder, optim.SGD(encoder.parameters(), lr=0.001))


def all_reduce(store):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("shardstep", f"file://{store}", rank=rank, world_size=size)
    while True:
        time.sleep(STEP_SECONDS)
        dist.all_reduce(torch.ones(1024))
