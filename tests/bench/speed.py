"""Synchronous training from Python against DDP and an RPC server, on one host and on slow links."""

import dataclasses
import re
from functools import partial
from pathlib import Path

from tests.bench import contender, report, rpc_server
from tests.bench.network import MEGABITS, Network
from tests.bench.race import MIB, WORKERS, race
from tests.bench.turns import HERE, Contender, take_turns
from tests.bench.workloads import WORKLOADS

OURS = "Shardstep, default"
OVERLAP = "Shardstep, overlap"
TUNED = "DDP, tuned"


def _shardstep(label, workload, servers=(HERE,), variables=None, **settings):
    train = partial(contender.with_shardstep, **settings)
    return Contender(label, train, workload, servers, variables or {})


def _tuned_ddp(workload, bucket_sizes, label=TUNED, **settings):
    """One for each size. Ratios are against the fastest."""
    for size in bucket_sizes:
        train = partial(contender.tuned_ddp, bucket_cap_mb=size, **settings)
        yield Contender(f"{label}, {size} MiB buckets", train, workload, tuned_malloc=True)


def _compute(workload):
    label = "Forward and backward alone"
    return Contender(label, contender.compute_alone, workload, tuned_malloc=True)


def _race(name, setting, plan, contenders, steps, **where):
    report.title(name, f"{setting}, {plan.rounds} rounds of {steps} steps")
    return take_turns(plan, contenders, steps, **where)


def dense(plan):
    workload, tcp = WORKLOADS["dense"], "Shardstep, TCP only"
    rpc = partial(Contender, train=rpc_server.take_part, workload=workload, serving_ranks=1)
    contenders = [
        _compute(workload),
        Contender("DDP, default", contender.ddp, workload),
        *_tuned_ddp(workload, (16, 100)),  # A layer each, and all in one.
        rpc("RPC server"),
        rpc("RPC server, tuned malloc", tuned_malloc=True),
        _shardstep(OURS, workload),
        _shardstep(OVERLAP, workload, overlap=True),
        _shardstep(tcp, workload, variables={"SHARDSTEP_SHARED_MEMORY": 0}),
    ]
    results = _race("dense", f"{WORKERS} workers, 1 server, Adam", plan, contenders, steps=6)
    results.compare("dense", OURS, "tuned DDP", TUNED, 1.5)
    results.compare("dense, overlap", OVERLAP, "tuned DDP", TUNED)
    results.compare("dense, TCP only", tcp, "the RPC server", "RPC server", 1.25)
    results.compare("dense, TCP only", tcp, "tuned DDP", TUNED)


def links(plan):
    workload, bf16 = WORKLOADS["links"], {"SHARDSTEP_WIRE": "bf16"}
    half, beside = "DDP, 16-bit hook", "Shardstep, servers on worker hosts"
    with Network() as network:
        workers, servers = ([network.slow_host() for _ in range(4)] for _ in range(2))
        contenders = [
            *_tuned_ddp(workload, (4, 25)),  # A layer each, and all in one.
            *_tuned_ddp(workload, (4,), f"{half}, fp16", hook=contender.fp16_hook),
            *_tuned_ddp(workload, (4,), f"{half}, bf16", hook=contender.bf16_hook),
            _shardstep(OURS, workload, servers),
            _shardstep(OVERLAP, workload, servers, overlap=True),
            _shardstep("Shardstep, bf16", workload, servers, bf16),
            _shardstep(beside, workload, workers),
        ]
        setting = f"4 worker hosts and 4 server hosts at {MEGABITS} Mbit/s each way, Adam"
        results = _race("links", setting, plan, contenders, steps=3, workers=workers)
    crossing = workload.parameter_bytes() * 8 / MEGABITS / 1e3
    report.note(f"the model crosses one link in {crossing:.0f} ms")
    results.compare("links", OURS, "tuned DDP", TUNED, 1.25)
    results.compare("links, overlap", OVERLAP, "tuned DDP", TUNED)
    results.compare("links, bf16", "Shardstep, bf16", "DDP with a 16-bit hook", half, 1.25)
    results.compare("links, servers on worker hosts", beside, "tuned DDP", TUNED, 0.95)


def _with_stock_clipping(
    name, label, setting, plan, workload, bucket_sizes, target, servers, **how
):
    backend, workers = "Shardstep's backend", 'Shardstep, step_on="workers"'
    contenders = list(_tuned_ddp(workload, bucket_sizes, clips=True))
    same_script = _tuned_ddp(workload, bucket_sizes, backend, clips=True, backend="shardstep")
    contenders += [dataclasses.replace(each, servers=servers) for each in same_script]
    contenders.append(Contender(workers, contender.on_workers, workload, servers))
    results = _race(name, f"{setting}, fused Adam, stock clipping", plan, contenders, **how)
    results.compare(f"{label}, the backend", backend, "tuned DDP", TUNED, target)
    results.compare(f"{label}, on workers", workers, "tuned DDP", TUNED, target)


def dense_clipped(plan):
    described = "dense-clipped", "dense, clipped", f"{WORKERS} workers, 1 server"
    _with_stock_clipping(*described, plan, WORKLOADS["dense"], (16, 100), 1.0, (HERE,), steps=6)


def links_clipped(plan):
    setting = f"4 worker hosts and 4 server hosts at {MEGABITS} Mbit/s each way"
    with Network() as network:
        workers, servers = ([network.slow_host() for _ in range(4)] for _ in range(2))
        _with_stock_clipping(
            *("links-clipped", "links, clipped", setting, plan, WORKLOADS["links"], (4, 25), 1.1),
            servers,
            steps=3,
            workers=workers,
        )


def connections(plan):
    one, four = labels = ("Shardstep, 1 connection", "Shardstep, 4 connections")
    with Network() as network:
        workers = [network.host_with_slow_connections() for _ in range(WORKERS)]
        servers = [network.host()]
        contenders = [
            _shardstep(label, WORKLOADS["links"], servers, {"SHARDSTEP_CONNECTIONS": count})
            for label, count in zip(labels, (1, 4), strict=True)
        ]
        setting = f"{WORKERS} workers, 1 server, {MEGABITS} Mbit/s each way for each connection"
        results = _race("connections", setting, plan, contenders, steps=3, workers=workers)
    if one in results and four in results:
        ratio = results[one].median / results[four].median
        report.note(f"4 connections, speed over 1: {ratio:.2f}x")


def compute_bound(name, label, plan):
    workload = WORKLOADS[name]
    contenders = [
        _compute(workload),
        *_tuned_ddp(workload, (4, 25)),
        _shardstep(OURS, workload),
        _shardstep(OVERLAP, workload, overlap=True),
    ]
    setting = f"{WORKERS} workers with a batch of {workload.batch} each, 1 server, Adam"
    results = _race(name, setting, plan, contenders, steps=4)
    results.compare(label, OURS, "tuned DDP", TUNED, 1.0)


def latency(plan):
    workload = WORKLOADS["latency"]
    contenders = [
        _compute(workload),
        Contender("DDP, default", contender.ddp, workload),
        *_tuned_ddp(workload, (25,)),
        _shardstep(OURS, workload),
        _shardstep("Shardstep, TCP only", workload, variables={"SHARDSTEP_SHARED_MEMORY": 0}),
    ]
    setting = f"{workload.parameter_bytes() // 4:,} parameters, {WORKERS} workers, 1 server, Adam"
    results = _race("latency", setting, plan, contenders, steps=200)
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
        _shardstep(label, workload, kind=optimizer)
        for label, workload in zip(labels, (small, large), strict=True)
    ]
    setting = f"{large.parameter_bytes() / 4e6:.0f}M parameters, {WORKERS} workers, {optimizer}"
    results = _race("scale", setting, plan, contenders, steps=3)
    if one in results and ten in results:
        time = results[ten].median / results[one].median / growth
        report.verdict("time per parameter over dense's", time, "x", at_most=1.25)
        memory = results[ten].peak / results[one].peak / growth
        report.verdict("memory per parameter over dense's", memory, "x", at_most=1.25)


def many_tensors(plan):
    workload = WORKLOADS["many-tensors"]
    contenders = [
        Contender("DDP, default", contender.ddp, workload),
        *_tuned_ddp(workload, (25,)),
        _shardstep(OURS, workload),
    ]
    results = _race("many-tensors", f"{WORKERS} workers, 1 server, Adam", plan, contenders, 40)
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
