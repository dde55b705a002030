"""What DDP scripts use beside DDP itself. Each is a case as in tests/parity/cases.py."""

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.parity.cases import STEPS, begin, sgd

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


@script
def tuned(run):
    settings = {"gradient_as_bucket_view": True, "static_graph": True, "bucket_cap_mb": 0.01}
    run.train(begin(run, **settings), STEPS)


@script
def zero_redundancy(run):
    model = run.new_net()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=1e-3)
    run.train(run.start(model, optimizer), STEPS)
    optimizer.consolidate_state_dict(0)
    if run.rank > 0:
        run.optimizers = []


@script
def sparse_gradients(run):
    torch.manual_seed(run.rank)
    model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 1)).to(run.device)
    optimizer = run.start(model, optim.SGD(model.parameters(), lr=0.1))
    for _ in STEPS:
        optimizer.zero_grad()
        run.net(torch.randint(50, (8,)).to(run.device)).square().mean().backward()
        optimizer.step()


@script
def in_subgroups(run):
    first, others = dist.new_group([0]), dist.new_group(list(range(1, run.world_size)))
    run.train(begin(run, process_group=others if run.rank else first), STEPS)


def with_hook(run, state, hook):
    model = run.new_net()
    for parameter in (model.nothing, model.scale):  # PowerSGD cannot take their shapes.
        parameter.requires_grad_(False)
    optimizer = run.start(model, sgd(model.parameters()))
    run.net.register_comm_hook(state, hook)
    run.train(optimizer, STEPS)


@script
def all_reduce_hook(run):
    with_hook(run, None, default_hooks.allreduce_hook)


@script
def built_in_hook(run):
    optimizer = begin(run)
    run.net._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    run.train(optimizer, STEPS)


def fp16_hook(run):
    with_hook(run, None, default_hooks.fp16_compress_hook)


def power_sgd(run):
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
    with_hook(run, state, powerSGD_hook.powerSGD_hook)


AMPLIFYING = {each.__name__: each for each in (fp16_hook, power_sgd)}
"""These magnify rounding, so they are compared on two ranks, where a sum has only one order."""
