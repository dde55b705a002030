"""One process of a benchmark: python -m tests.bench.contender KIND WORKLOAD WARM_UP STEPS.

Rank 0 prints the seconds that each step took, and every process its peak memory.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import shardstep
from tests.bench import rpc_server
from tests.bench.workloads import WORKLOADS

DEVICE = os.environ.get("BENCH_DEVICE", "cpu")


def stepper(workload, model, optimizer, clips=False):
    def step():
        optimizer.zero_grad()
        workload.loss(model, DEVICE).backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def compute_alone(workload, measure):
    model = workload.model().to(DEVICE)

    def step():
        model.zero_grad()
        workload.loss(model, DEVICE).backward()

    measure(step)


def one_process(workload, measure):
    model = workload.model().to(DEVICE)
    measure(stepper(workload, model, torch.optim.Adam(model.parameters(), fused=True)))


def ddp(workload, measure, fused=None, hook=None, backend="gloo", clips=False, **settings):
    dist.init_process_group(backend)
    model = DistributedDataParallel(workload.model().to(DEVICE), **settings)
    if hook:
        model.register_comm_hook(None, hook)
    measure(stepper(workload, model, torch.optim.Adam(model.parameters(), fused=fused), clips))
    dist.barrier()
    dist.destroy_process_group()


def tuned_ddp(workload, measure, **settings):
    ddp(workload, measure, fused=True, gradient_as_bucket_view=True, static_graph=True, **settings)


fp16_hook = default_hooks.fp16_compress_hook


def bf16_hook(group, bucket):
    """Gloo sums bf16, but DDP refuses a hook of the stock one's name where there is no NCCL."""
    return default_hooks.bf16_compress_hook(group, bucket)


def with_shardstep(workload, measure, kind="Adam", **settings):
    model = workload.model().to(DEVICE)
    local = getattr(torch.optim, kind)(model.parameters())
    with shardstep.DistributedOptimizer(model, local, **settings) as optimizer:
        optimizer.job.checkpoint()  # The one at the start would be written during the timing.
        step = stepper(workload, model, optimizer)
        if settings.get("overlap"):
            # A forward waits for the last weights, which would else cross in a rival's turn.
            measure(step, settle=lambda: workload.loss(model, DEVICE))
        else:
            measure(step)


def clipped_on_servers(workload, measure, max_norm):
    model = workload.model().to(DEVICE)
    with shardstep.DistributedOptimizer(model, torch.optim.Adam(model.parameters())) as optimizer:

        def step():
            optimizer.zero_grad()
            workload.loss(model, DEVICE).backward()
            optimizer.clip_grad_norm_(max_norm)
            optimizer.step()

        optimizer.job.checkpoint()
        measure(step)


def elastic(workload, measure):
    """With a slot for each worker, so that a slot takes as long as a step."""
    model = workload.model().to(DEVICE)
    local = torch.optim.Adam(model.parameters())
    with shardstep.DistributedOptimizer(model, local, slots=shardstep.world_size()) as optimizer:
        optimizer.job.checkpoint()
        slots, step = iter(optimizer.job.slots(2**31)), stepper(workload, model, optimizer)
        measure(lambda: (next(slots), step()))


def on_workers(workload, measure):
    model = workload.model().to(DEVICE)
    local = torch.optim.Adam(model.parameters(), fused=True)
    with shardstep.DistributedOptimizer(model, local, step_on="workers") as optimizer:
        optimizer.job.checkpoint()
        measure(stepper(workload, model, optimizer, clips=True))


KINDS = {
    "alone": one_process,
    "ddp": ddp,
    "tuned-ddp": tuned_ddp,
    "rpc": rpc_server.take_part,
    "tuned-rpc": rpc_server.take_part,
    "shardstep": with_shardstep,
}


def main(kind, workload, warm_up, steps):
    def measure(step):
        torch.manual_seed(1 + int(os.environ["RANK"]))
        for number in range(int(warm_up) + int(steps)):
            began = time.perf_counter()
            step()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            if number >= int(warm_up) and os.environ["RANK"] == "0":
                print("step_seconds", time.perf_counter() - began)

    KINDS[kind](WORKLOADS[workload], measure)
    # For its VmHWM. getrusage() would also count the parent that this process was forked from.
    print(Path("/proc/self/status").read_text())


if __name__ == "__main__":
    main(*sys.argv[1:])
