"""Hogwild: its accuracy against synchronous training, and its speed beside a slow worker.

One process of the second is: python -m tests.bench.hogwild KIND PAUSE.
"""

import os
import re
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardstep
from tests.bench.race import PATIENCE, TUNED_MALLOC, WARM_UP, numbers, verdict
from tests.bench.workloads import Workload
from tests.processes import BIN, Host, reserved_port

DEMO = "--model cnn --data /usr/share/datasets/fashion-mnist --epochs 3 --schedule cosine"
# An asynchronous step is one worker's batch, so an epoch has twice the steps of half the size.
DEMO_RATES = {"sync": "--lr 3e-3 --warmup 50", "async": "--lr 2e-3 --warmup 100"}

WORKLOAD = Workload(layers=3, width=512, batch=512)
WORKERS = 3
THREADS = max(1, len(os.sched_getaffinity(0)) // WORKERS)
SLOWDOWN = 5
STEPS = 30


def hogwild_accuracy(_rounds):
    print("\nhogwild-accuracy: the Fashion-MNIST demo, 2 servers, 2 workers, one run", flush=True)
    accuracy = {}
    for mode, rates in DEMO_RATES.items():
        launcher = (BIN / "shardstep", "run", "--servers", 2, "--workers", 2, "--mode", mode, "--")
        flags = f"{DEMO} {rates} --eval-every 1000000".split()
        with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
            output = host.start(*launcher, BIN / "shardstep-worker", *flags).succeeds(PATIENCE)
        accuracy[mode] = 100 * float(re.findall(r"test accuracy: ([\d.]+)", output)[-1])
        print(f"  {mode:6} {rates:24} {accuracy[mode]:.2f}%", flush=True)
        for line in re.findall(r"rank \d+ staleness: .*", output):
            print(f"    {line}")
    verdict("accuracy lost", accuracy["sync"] - accuracy["async"], " points", at_most=1.5)


def straggler(rounds):
    print(f"\nstraggler: {WORKERS} workers, one slowed {SLOWDOWN}x, {rounds} rounds", flush=True)
    compute = statistics.median(numbers("seconds", _run("compute", 0)))
    pause = (SLOWDOWN - 1) * compute
    print(
        f"  a batch takes {compute * 1e3:.1f} ms, and the slow worker sleeps {pause * 1e3:.1f} ms"
    )
    rates = {"ddp": [], "hogwild": []}
    for _ in range(rounds):
        for kind, of_kind in rates.items():
            of_kind += numbers("samples_per_second", _run(kind, pause))
    theirs, ours = map(statistics.median, rates.values())
    print(f"  samples a second: tuned DDP {theirs:.0f}, Hogwild {ours:.0f}")
    verdict("speed over tuned DDP", ours / theirs, "x", 2)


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
