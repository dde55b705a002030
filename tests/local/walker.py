"""A worker, in the test's own process, whose every step adds a chosen number to its weights."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn, optim

import shardstep
from tests.processes import PATIENCE

AVERAGING = {"local_steps": 4, "outer_lr": 1.0, "outer_momentum": 0.0, "fragments": 1, "delay": 0}


class Walker:
    """Calls that may wait for others run on a thread of its own."""

    def __init__(self, host, servers, rank=0, stride=1.0, **settings):
        self.model = nn.ParameterList([torch.zeros(5000), torch.zeros(5000)])
        self.stride = stride
        settings = (
            {"grace": 600, "worker_name": f"w{rank}", "world_size": rank + 1} | AVERAGING | settings
        )
        self.optimizer = shardstep.DistributedOptimizer(
            self.model,
            optim.SGD(self.model.parameters(), lr=1),
            mode="local",
            servers=servers,
            rank=rank,
            **settings,
        )
        self.job = self.optimizer.job
        self._thread = ThreadPoolExecutor(1)
        host.callback(self._thread.shutdown, wait=False)
        host.callback(self.die)

    @property
    def position(self):
        (value,) = torch.cat(list(self.model)).unique().tolist()
        return value

    def walk(self, steps):
        for _ in range(steps):
            for parameter in self.model:
                parameter.grad = torch.full_like(parameter, -self.stride)
            self.optimizer.step()

    def begin(self, call, *arguments):
        """Returns what waits for the call's end."""
        future = self._thread.submit(call, *arguments)
        return lambda: future.result(PATIENCE)

    def die(self):
        self.optimizer.__exit__(RuntimeError, RuntimeError("dead"), None)


def together(walkers, call):
    for finish in [each.begin(call, each) for each in walkers]:
        finish()
