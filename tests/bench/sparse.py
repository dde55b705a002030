"""A large embedding under a small MLP: against DDP, and with most of its rows on disk.

One process is: python -m tests.bench.sparse KIND ROWS STEPS.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardstep
from tests.bench import report
from tests.bench.race import (
    MIB,
    PATIENCE,
    THREADS,
    TUNED_MALLOC,
    WARM_UP,
    WORKERS,
    Result,
    numbers,
)
from tests.processes import Host, reserved_port

ROWS, DIM, BATCH, FIELDS = 2_000_000, 64, 1024, 26
STEPS = 20
LABELS = {
    "ddp": "DDP, tuned",
    "sparse": "nn.Embedding(sparse=True)",
    "table": "shardstep.Embedding",
}


def sparse(rounds):
    setting = f"{ROWS:,} x {DIM}, {WORKERS} workers, Adagrad, {rounds} rounds of {STEPS} steps"
    report.title("sparse", setting)
    results = {kind: Result() for kind in LABELS}
    for _ in range(rounds):
        for kind, result in results.items():
            _run(kind, ROWS, STEPS, result)
    report.table(
        ["", "Median ms a step", "Middle half", "One worker's peak MiB"],
        [[LABELS[k], *each.timing(), f"{each.peak / MIB:.0f}"] for k, each in results.items()],
    )
    for kind in ("sparse", "table"):
        report.speed(LABELS[kind], "tuned DDP", results["ddp"].median / results[kind].median, 1.3)
    larger = Result()
    _run("table", 100 * ROWS, STEPS, larger)
    report.note(f"a worker's peak with ids from 100 times the rows: {larger.peak / MIB:.0f} MiB")
    report.verdict(
        "its memory over the first", larger.peak / results["table"].peak, "x", at_most=1.1
    )


def spill(rounds):
    size = ROWS * DIM * 4 * 2  # Weights and Adagrad's sums.
    budget, steps = size // 10, 2 * STEPS * rounds
    report.title("spill", f"A full table of {size / MIB:.0f} MiB, {steps} steps")
    rows = []
    in_memory, spilled = Result(), Result()
    for memory, result in ((2 * size, in_memory), (budget, spilled)):
        hit_rate, read = _run("full-table", ROWS, steps, result, "--table-memory", memory)
        figures = (f"{result.server_peak / MIB:.0f}", f"{hit_rate:.1f}%", f"{read / MIB:.0f}")
        rows.append([f"{memory / MIB:.0f} MiB", *result.timing(), *figures])
    figures = ("Server's peak MiB", "Hit rate", "MiB read from the device")
    report.table(["Budget", "Median ms a step", "Middle half", *figures], rows)
    report.note(f"the page cache was {'warm' if read < budget else 'not warm'}")
    report.verdict("speed over in memory", in_memory.median / spilled.median, "x", 0.5)
    limit = 1.25 * budget / MIB + 128
    report.verdict("server peak memory", spilled.server_peak / MIB, " MiB", at_most=limit)


def _run(kind, rows, steps, result, *server_flags):
    """Adds to `result`. Returns the server's hit rate, and the bytes that it read from disk."""
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host, reserved_port() as port:
        server = None if kind == "ddp" else host.server(*server_flags)
        workers = host.workers(
            WORKERS,
            *(sys.executable, "-m", "tests.bench.sparse", kind, rows, steps),
            SHARDSTEP_SERVERS=server and server.address,
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=port,
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS=THREADS,
            **({} if server else TUNED_MALLOC),
        )
        output = "".join(worker.succeeds(PATIENCE) for worker in workers)
        result.seconds += numbers("step_seconds", output)
        result.peak = max(result.peak, 1024 * max(numbers("VmHWM:", output)))
        if server is None:
            return None
        result.server_peak = max(result.server_peak, server.memory("VmHWM"))
        (read,) = numbers("read_bytes:", Path(f"/proc/{server.pid}/io").read_text())
        return float(server.expect(r"([\d.]+)% of \d+ row reads")[1]), read


def _model(embedding):
    torch.manual_seed(0)
    layers = (nn.Flatten(), nn.Linear(FIELDS * DIM, 256), nn.ReLU(), nn.Linear(256, 1))
    return nn.Sequential(embedding, *layers)


def _measure(model, optimizers, rows, steps, on_next_ids=lambda ids: None):
    def draw():
        return (torch.rand(BATCH, FIELDS) ** 4 * rows).long()

    torch.manual_seed(1 + shardstep.rank())
    ids = draw()
    for number in range(WARM_UP + steps):
        began = time.perf_counter()
        for optimizer in optimizers:
            optimizer.zero_grad()
        clicks = torch.rand(BATCH, 1).round()
        nn.functional.binary_cross_entropy_with_logits(model(ids), clicks).backward()
        on_next_ids(ids := draw())
        for optimizer in optimizers:
            optimizer.step()
        if number >= WARM_UP and shardstep.rank() == 0:
            print("step_seconds", time.perf_counter() - began)


def _ddp(rows, steps):
    dist.init_process_group("gloo")
    model = _model(nn.Embedding(rows, DIM, sparse=True))
    # The fused Adagrad takes no sparse gradient.
    optimizers = [
        optim.Adagrad(model[0].parameters()),
        optim.Adagrad(model[1:].parameters(), fused=True),
    ]
    _measure(DistributedDataParallel(model, gradient_as_bucket_view=True), optimizers, rows, steps)
    dist.barrier()
    dist.destroy_process_group()


def _sparse(rows, steps):
    model = _model(nn.Embedding(rows, DIM, sparse=True))
    with shardstep.DistributedOptimizer(model, optim.Adagrad(model.parameters())) as optimizer:
        optimizer.job.checkpoint()  # The one at the start would be written during the timing.
        _measure(model, [optimizer], rows, steps)


def _table(rows, steps, fill=False):
    table = shardstep.Embedding("table", DIM)
    model = _model(table)
    with shardstep.DistributedOptimizer(model, optim.Adagrad(model.parameters())) as optimizer:
        # From the rarest ids to the commonest, so that every row is stored.
        for top in range(rows if fill else 0, 0, -WORKERS * BATCH * FIELDS):
            ids = top - 1 - torch.arange(shardstep.rank(), WORKERS * BATCH * FIELDS, WORKERS)
            optimizer.zero_grad()
            table(ids[ids >= 0]).square().sum().div(rows).backward()
            optimizer.step()
        _measure(model, [optimizer], rows, steps, lambda ids: optimizer.prefetch_rows({table: ids}))


KINDS = {
    "ddp": _ddp,
    "sparse": _sparse,
    "table": _table,
    "full-table": lambda rows, steps: _table(rows, steps, fill=True),
}

if __name__ == "__main__":
    KINDS[sys.argv[1]](int(sys.argv[2]), int(sys.argv[3]))
    print(Path("/proc/self/status").read_text())
