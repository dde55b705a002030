"""A server by itself: its kernel's and coordinator's speed, its memory, and its CPU when idle."""

import itertools
import re
import tempfile
import time
from pathlib import Path

import torch

import shardstep
from tests.bench import contender, report
from tests.bench.race import MIB, PATIENCE, WORKERS, Result, numbers
from tests.bench.workloads import WORKLOADS
from tests.elastic.forks import Forked
from tests.processes import BIN, Host

SETTLING, IDLING = 2, 10
"""Seconds."""


def kernel(plan):
    elements = WORKLOADS["dense"].parameter_bytes() // 4
    report.title("kernel", f"The sum of two gradients and Adam, {elements:,} values, one thread")
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        output = host.start(BIN / "bench-kernel", elements, 10 * plan.rounds).succeeds(PATIENCE)
    ours, theirs = (Result(numbers(f"{who}_seconds", output)) for who in ("shardstep", "torch"))
    rows = [["torch's add, divide and fused Adam", *theirs.timing()], ["Shardstep", *ours.timing()]]
    report.table(["", "Median ms", "Middle half"], rows)
    report.verdict("speed over torch", theirs.median / ours.median, "x", 1.4)


def memory(_plan):
    report.title("memory", "One server, and small jobs one after the other")
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        server = host.server()
        peaks = {}
        for steps in (1000, 10000):
            command = [BIN / "bench-dense", 2, 256, steps, 0]
            job = {"SHARDSTEP_SERVERS": server.address, "SHARDSTEP_JOB": steps}
            for worker in host.workers(WORKERS, *command, **job):
                worker.succeeds(PATIENCE)
            peaks[steps] = server.memory("VmHWM") / MIB
    rows = [[f"{steps:,} steps", f"{peak:.1f}"] for steps, peak in peaks.items()]
    report.table(["After a job of", "Peak MiB"], rows)
    report.verdict("growth", peaks[10000] - peaks[1000], " MiB", at_most=2)


def coordinator(plan):
    report.title(
        "coordinator",
        "The real coordinator, with mock workers, 16 mock shards and a model of 1,600 chunks",
    )
    sizes, medians = (16, 64, 256, 1024), {}
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        for mode, size in itertools.product(("sync", "elastic"), sizes):
            run = host.start(BIN / "bench-coordinator", mode, size, 16, 20 * plan.rounds)
            medians[mode, size] = Result(numbers("step_seconds", run.succeeds(PATIENCE))).median
    rows = [[f"{n:,}", *(f"{medians[m, n] * 1e3:.2f}" for m in ("sync", "elastic"))] for n in sizes]
    report.table(["Workers", "Median ms a step, fixed", "Elastic"], rows)
    for mode, name in (("sync", "fixed"), ("elastic", "elastic")):
        growth = medians[mode, 256] / medians[mode, 16]
        report.verdict(f"{name}, time at 256 workers over 16", growth, "x", at_most=16)
        report.note(f"{name}, at 1,024 over 256: {medians[mode, 1024] / medians[mode, 256]:.2f}x")


def staging(_plan):
    report.title("staging", "An elastic job of the dense model over TCP, 4 workers, Adam, 4 steps")
    peaks = {}
    for slots in (4, 64):
        with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
            server = host.server()
            for worker in [Forked(host, _take_slots, server.address, slots) for _ in range(4)]:
                worker.succeeds(PATIENCE)
            peaks[slots] = server.memory("VmHWM") / MIB
    report.table(["Slots", "Server's peak MiB"], [[str(k), f"{v:.0f}"] for k, v in peaks.items()])
    report.verdict("at 64 slots over 4", peaks[64] / peaks[4], "x", at_most=1.2)


def _take_slots(servers, slots):
    torch.set_num_threads(1)
    model = WORKLOADS["dense"].model()
    settings = {"servers": servers, "slots": slots, "shared_memory": 0}
    with shardstep.DistributedOptimizer(
        model, torch.optim.Adam(model.parameters()), **settings
    ) as optimizer:
        step = contender.stepper(WORKLOADS["dense"], model, optimizer)
        for _ in optimizer.job.slots(4):
            step()


def idle(_plan):
    report.title("idle", f"A server with `--http` on, over {IDLING} s after it has served a job")
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        server = host.server("--http", "127.0.0.1:0")
        job = {"SHARDSTEP_SERVERS": server.address, "WORLD_SIZE": WORKERS}
        workers = [Forked(host, _train, variables=job | {"RANK": r}) for r in range(WORKERS)]
        for worker in workers:
            worker.succeeds(PATIENCE)
        server.expect("closed after")
        time.sleep(SETTLING)
        before = _activity(server.pid)
        time.sleep(IDLING)
        ticks, wake_ups = (b - a for a, b in zip(before, _activity(server.pid), strict=True))
        assert server.running(), server.output
    report.table(["CPU clock ticks", "Wake-ups of any thread"], [[str(ticks), str(wake_ups)]])
    report.verdict("CPU used", ticks, " ticks", at_most=0)


def _train():
    contender.with_shardstep(WORKLOADS["links"], lambda step: [step() for _ in range(5)])


def _activity(pid):
    """The clock ticks that a process has used, and how often its threads have been run."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    threads = "".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    switches = re.findall(r"voluntary_ctxt_switches:\s+(\d+)", threads)
    return int(user) + int(system), sum(map(int, switches))
