"""A job of one worker, in the test's own process, whose traffic can be counted."""

import contextlib

import torch
from torch import nn, optim

import shardstep
from tests.proxy import Proxy

WIDTH = 256
MODEL_BYTES = 4 * 4 * WIDTH * WIDTH
STEPS = 10


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)))


def wrap(model, servers, **settings):
    stock = optim.SGD(model.parameters(), lr=0.1)
    return shardstep.DistributedOptimizer(model, stock, servers=servers, **settings)


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(WIDTH)).square().mean().backward()
    optimizer.step()


def train_and_count(server, **settings):
    """The final digest, and how many times the model crossed TCP in each step."""
    model = new_model()
    with contextlib.ExitStack() as stack:
        proxy = stack.enter_context(Proxy(server.address, record=True))
        optimizer = stack.enter_context(wrap(model, proxy.address, **settings))
        step(model, optimizer)
        before = len(proxy.recording)
        for _ in range(STEPS):
            step(model, optimizer)
        crossings = (len(proxy.recording) - before) / STEPS / MODEL_BYTES
    return optimizer.job.digest(), crossings
