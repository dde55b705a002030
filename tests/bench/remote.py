"""A remote call and its backward pass, beside torch.distributed.rpc with distributed autograd."""

import os
from functools import partial

import torch
from torch.distributed import autograd, rpc

import shardstep
from tests.bench import report
from tests.bench.turns import HERE, Contender, take_turns

SIZES = {"small": (16, 400), "4 MiB": (1 << 20, 40)}
"""Elements, and the round trips in a turn."""
_TCP = {"_transports": ["uv"], "_channels": ["basic"]}


def double(x):
    return x * 2


def with_shardstep(elements, measure):
    if os.environ["RANK"] == "1":
        return shardstep.serve("double", double, timeout=600)
    remote, x = shardstep.RemoteModule("double"), torch.randn(elements, requires_grad=True)

    def step():
        x.grad = None
        remote(x).sum().backward()

    measure(step)


def with_rpc(elements, measure, **choices):
    rank = int(os.environ["RANK"])
    options = rpc.TensorPipeRpcBackendOptions(**choices)
    rpc.init_rpc(("caller", "host")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    x = torch.randn(elements, requires_grad=True)

    def step():
        with autograd.context() as context:
            autograd.backward(context, [rpc.rpc_sync("host", double, (x,)).sum()])
            autograd.get_gradients(context)[x]

    if rank == 0:
        measure(step)
    rpc.shutdown(timeout=3600)


def round_trips(plan):
    ours, tcp = "Shardstep, default", "Shardstep, TCP only"
    for size, (elements, steps) in SIZES.items():
        contender = partial(Contender, workload=elements, serving_ranks=1, threads=1)
        contenders = [
            contender("RPC, default", with_rpc),
            contender("RPC, tuned malloc", with_rpc, tuned_malloc=True),
            contender("RPC, TCP only", partial(with_rpc, **_TCP), tuned_malloc=True),
            contender(ours, with_shardstep, servers=(HERE,)),
            contender(
                tcp, with_shardstep, servers=(HERE,), variables={"SHARDSTEP_SHARED_MEMORY": 0}
            ),
        ]
        setting = (
            f"{elements:,} float32 values each way, {plan.rounds} rounds of {steps} round trips"
        )
        report.title("remote", setting)
        results = take_turns(plan, contenders, steps, workers=(HERE,))
        results.compare(f"remote call, {size}", ours, "the fastest RPC", "RPC", 1.0)
        results.compare(f"remote call, {size}, TCP only", tcp, "RPC on TCP", "RPC, TCP only")
