"""Hogwild's speed beside a slow worker.

One process is: python -m tests.bench.hogwild KIND PAUSE.
"""

import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardstep
from tests.bench import report
from tests.bench.race import PATIENCE, TUNED_MALLOC, WARM_UP, numbers
from tests.bench.workloads import Workload
from tests.processes import Host, reserved_port

WORKLOAD = Workload(layers=3, width=512, batch=512)
WORKERS = 3
THREADS = max(1, len(os.sched_getaffinity(0)) // WORKERS)
SLOWDOWN = 5
STEPS = 30


def straggler(rounds):
    report.title("hogwild-straggler", f"{WORKERS} workers, one slowed {SLOWDOWN}x, {rounds} rounds")
    compute = statistics.median(numbers("seconds", _run("compute", 0)))
    pause = (SLOWDOWN - 1) * compute
    rates = {"ddp": [], "hogwild": []}
    for _ in range(rounds):
        for kind, of_kind in rates.items():
            of_kind += numbers("samples_per_second", _run(kind, pause))
    theirs, ours = map(statistics.median, rates.values())
    rows = [["DDP, tuned", f"{theirs:.0f}"], ["Shardstep, Hogwild", f"{ours:.0f}"]]
    report.table(["", "Samples a second"], rows)
    report.note(f"a batch takes {compute * 1e3:.1f} ms, and the slow one {pause * 1e3:.1f} ms more")
    report.speed("Hogwild, one slow worker", "tuned DDP", ours / theirs, 2)


def _run(kind, pause):
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host, reserved_port() as port:
        workers = host.workers(
            1 if kind == "compute" else WORKERS,
            *(sys.executable, "-m", "tests.bench.hogwild", kind, pause),
            SHARDSTEP_SERVERS=host.server().address if kind == "hogwild" else None,
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=port,
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS=THREADS,
            **({} if kind == "hogwild" else TUNED_MALLOC),
        )
        return "".join(worker.succeeds(PATIENCE) for worker in workers)


def _compute(_pause):
    model = WORKLOAD.model()
    for number in range(WARM_UP + STEPS):
        began = time.perf_counter()
        model.zero_grad()
        WORKLOAD.loss(model, "cpu").backward()
        if number >= WARM_UP:
            print("seconds", time.perf_counter() - began)


def _measure(model, optimizer, pause, batches_done, batches):
    """Trains until all workers together have done that many more batches."""

    def step():
        optimizer.zero_grad()
        loss = WORKLOAD.loss(model, "cpu")
        if dist.get_rank() == WORKERS - 1:
            time.sleep(pause)
        loss.backward()
        optimizer.step()

    torch.manual_seed(1 + dist.get_rank())
    for _ in range(WARM_UP):
        step()
    dist.barrier()
    step()  # An asynchronous worker learns the job's count from a step.
    first, began = batches_done(), time.perf_counter()
    while batches_done() < first + batches:
        step()
    if dist.get_rank() == 0:
        samples = (batches_done() - first) * WORKLOAD.batch
        print("samples_per_second", samples / (time.perf_counter() - began))
    dist.barrier()


def _ddp(pause):
    settings = {"gradient_as_bucket_view": True, "static_graph": True}
    model = DistributedDataParallel(WORKLOAD.model(), **settings)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    state = optimizer.state[next(model.parameters())]
    _measure(model, optimizer, pause, lambda: WORKERS * int(state["step"]), WORKERS * STEPS)


def _hogwild(pause):
    model = WORKLOAD.model()
    adam = torch.optim.Adam(model.parameters())
    with shardstep.DistributedOptimizer(model, adam, mode="async") as optimizer:
        _measure(model, optimizer, pause, lambda: optimizer.job.step, 2 * WORKERS * STEPS)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    {"compute": _compute, "ddp": _ddp, "hogwild": _hogwild}[sys.argv[1]](float(sys.argv[2]))
    dist.destroy_process_group()
