"""A synchronous parameter server on torch.distributed.rpc, with fused Adam, over TCP.

The last rank is the server. Each gradient is sent from its hook, and stepped and returned as soon
as every worker's has come, so that transfers overlap backward and each other.
"""

import os
import threading

import torch
from torch.distributed import rpc

_shards = []


class Shard:
    def __init__(self, parameter, workers):
        self.parameter = parameter
        self.workers = workers
        self.optimizer = torch.optim.Adam([parameter], fused=True)
        self.lock = threading.Lock()
        self.arrived = 0
        self.stepped = torch.futures.Future()

    def add(self, gradient):
        with self.lock:
            stepped = self.stepped
            self.arrived += 1
            self.parameter.grad = (
                gradient if self.arrived == 1 else self.parameter.grad.add_(gradient)
            )
            if self.arrived == self.workers:
                self.parameter.grad.div_(self.workers)
                self.optimizer.step()
                self.arrived, self.stepped = 0, torch.futures.Future()
                stepped.set_result(self.parameter.detach())
        return stepped


@rpc.functions.async_execution
def push(index, gradient):
    return _shards[index].add(gradient)


def train(workload, measure):
    model = workload.model()
    replies = []
    for index, parameter in enumerate(model.parameters()):
        parameter.register_post_accumulate_grad_hook(
            lambda p, i=index: replies.append((p, rpc.rpc_async("server", push, (i, p.grad))))
        )

    def step():
        model.zero_grad()
        workload.loss(model, "cpu").backward()
        for parameter, reply in replies:
            parameter.data = reply.wait()
        replies.clear()

    measure(step)


def take_part(workload, measure):
    rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - 1
    if rank == workers:
        _shards.extend(Shard(p, workers) for p in workload.model().parameters())
    options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"], _channels=["basic"])
    name = "server" if rank == workers else f"worker{rank}"
    rpc.init_rpc(name, rank=rank, world_size=workers + 1, rpc_backend_options=options)
    if rank < workers:
        train(workload, measure)
    rpc.shutdown()
