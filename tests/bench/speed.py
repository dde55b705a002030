"""Synchronous training from Python against DDP and an RPC server, on one host."""

import re
from functools import partial
from pathlib import Path

from tests.bench import contender, report, rpc_server
from tests.bench.lineup import (
    BACKEND,
    ON_WORKERS,
    OURS,
    OVERLAP,
    TUNED,
    compute_alone,
    ours,
    run_race,
    tuned_ddp,
    with_stock_clipping,
)
from tests.bench.race import MIB, WORKERS, race
from tests.bench.turns import HERE, Contender
from tests.bench.workloads import WORKLOADS


def dense(plan):
    workload, tcp = WORKLOADS["dense"], "Shardstep, TCP only"
    rpc = partial(Contender, train=rpc_server.take_part, workload=workload, serving_ranks=1)
    contenders = [
        compute_alone(workload),
        Contender("DDP, default", contender.ddp, workload),
        *tuned_ddp(workload, (16, 100)),  # A layer each, and all in one.
        rpc("RPC server"),
        rpc("RPC server, tuned malloc", tuned_malloc=True),
        ours(OURS, workload),
        ours(OVERLAP, workload, overlap=True),
        ours(tcp, workload, variables={"SHARDSTEP_SHARED_MEMORY": 0}),
    ]
    results = run_race("dense", f"{WORKERS} workers, 1 server, Adam", plan, contenders, steps=6)
    results.compare("dense", OURS, "tuned DDP", TUNED, 1.6)
    results.compare("dense, overlap", OVERLAP, "tuned DDP", TUNED)
    results.compare("dense, TCP only", tcp, "the RPC server", "RPC server", 1.25)
    results.compare("dense, TCP only", tcp, "tuned DDP", TUNED)


def dense_clipped(plan):
    workload = WORKLOADS["dense"]
    contenders = [
        *tuned_ddp(workload, (16, 100), clips=True),
        *with_stock_clipping(workload, (16, 100), (HERE,)),
    ]
    setting = f"{WORKERS} workers, 1 server, fused Adam, stock clipping"
    results = run_race("dense-clipped", setting, plan, contenders, steps=6)
    results.compare("dense, clipped, the backend", BACKEND, "tuned DDP", TUNED, 1.0)
    results.compare("dense, clipped, on workers", ON_WORKERS, "tuned DDP", TUNED, 1.0)


def compute_bound(name, label, target, plan):
    workload = WORKLOADS[name]
    contenders = [
        compute_alone(workload),
        *tuned_ddp(workload, (4, 25)),
        ours(OURS, workload),
        ours(OVERLAP, workload, overlap=True),
    ]
    setting = f"{WORKERS} workers with a batch of {workload.batch} each, 1 server, Adam"
    results = run_race(name, setting, plan, contenders, steps=8)
    results.compare(label, OURS, "tuned DDP", TUNED, target)


def latency(plan):
    workload = WORKLOADS["latency"]
    contenders = [
        compute_alone(workload),
        Contender("DDP, default", contender.ddp, workload),
        *tuned_ddp(workload, (25,)),
        ours(OURS, workload),
        ours("Shardstep, TCP only", workload, variables={"SHARDSTEP_SHARED_MEMORY": 0}),
    ]
    setting = f"{workload.parameter_bytes() // 4:,} parameters, {WORKERS} workers, 1 server, Adam"
    results = run_race("latency", setting, plan, contenders, steps=200)
    results.compare("10k parameters", OURS, "the faster DDP", "DDP", 1.0)


def scale(plan):
    small, large = WORKLOADS["dense"], WORKLOADS["ten-dense"]
    growth = large.parameter_bytes() / small.parameter_bytes()
    free = 1024 * int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1])
    # Each worker has weights, gradients and shared copies. The server has versions and moments.
    size = small.parameter_bytes() + large.parameter_bytes()
    with_sgd, with_adam = ((5 * WORKERS + copies) * size for copies in (3, 7))
    if free < with_sgd:
        raise report.Skipped(f"it needs {with_sgd / 1e9:.0f} GB, and {free / 1e9:.0f} GB are free")
    optimizer = "Adam" if free > with_adam else "SGD"
    one, ten = labels = ("Shardstep, dense", "Shardstep, ten times dense")
    contenders = [
        ours(label, workload, kind=optimizer)
        for label, workload in zip(labels, (small, large), strict=True)
    ]
    setting = f"{large.parameter_bytes() / 4e6:.0f}M parameters, {WORKERS} workers, {optimizer}"
    results = run_race("scale", setting, plan, contenders, steps=3)
    if one in results and ten in results:
        time = results[ten].median / results[one].median / growth
        report.verdict("time per parameter over dense's", time, "x", at_most=1.25)
        memory = results[ten].peak / results[one].peak / growth
        report.verdict("memory per parameter over dense's", memory, "x", at_most=1.25)


def many_tensors(plan):
    workload = WORKLOADS["many-tensors"]
    contenders = [
        Contender("DDP, default", contender.ddp, workload),
        *tuned_ddp(workload, (25,)),
        ours(OURS, workload),
    ]
    results = run_race("many-tensors", f"{WORKERS} workers, 1 server, Adam", plan, contenders, 40)
    results.compare("1,000 small tensors", OURS, "default DDP", "DDP, default", 1.0)
    results.compare("1,000 small tensors", OURS, "tuned DDP", TUNED)


def dense_from_cpp(plan):
    """The C++ worker cannot wait for a turn, so here each round starts every contender afresh."""
    kinds = ["ddp", "rpc", "tuned-rpc", "shardstep-c++", "shardstep"]
    results = race("dense", kinds, plan.rounds, steps=12, title="dense-c++")
    ours = results["shardstep-c++"]
    peers = {"rpc": "the RPC server", "tuned-rpc": "it with tuned malloc", "ddp": "default DDP"}
    for kind, peer in peers.items():
        target = 1.5 if kind == "ddp" else 1.15
        report.verdict(f"C++ speed over {peer}", results[kind].median / ours.median, "x", target)
    python = results["shardstep"].median / ours.median
    report.verdict("Python time over C++", python, "x", at_most=1.05)
    copies = 2 + 2 + WORKERS  # Weight versions, Adam's moments, staging.
    budget = 1.25 * copies * WORKLOADS["dense"].parameter_bytes() / MIB + 64
    report.verdict("server peak memory", ours.server_peak / MIB, " MiB", at_most=budget)
