"""Runs contenders in turns, round after round, so that a noisy neighbour hurts them alike."""

import os
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass, field

from tests.bench.workloads import WORKLOADS
from tests.processes import BIN, Host, reserved_port

WORKERS = 2
WARM_UP = 5
MIB = 2**20
THREADS = max(1, len(os.sched_getaffinity(0)) // WORKERS)
PATIENCE = 900

# Shardstep raises these itself, so the tuned peers get them too.
TUNED_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": 2**25,
    "MALLOC_TRIM_THRESHOLD_": 2**31 - 1,
    "MALLOC_ARENA_MAX": 1,
}

LABELS = {
    "alone": "one process, fused Adam",
    "compute": "forward and backward alone",
    "ddp": "DDP, default",
    "tuned-ddp": "DDP, tuned",
    "rpc": "RPC parameter server",
    "tuned-rpc": "RPC server, tuned malloc",
    "shardstep-c++": "Shardstep, C++",
    "shardstep": "Shardstep, Python",
}


@dataclass
class Result:
    seconds: list = field(default_factory=list)
    peak: int = 0
    server_peak: int = 0

    @property
    def median(self):
        return statistics.median(self.seconds)

    def timing(self):
        low, _, high = statistics.quantiles(self.seconds, n=4)
        return f"{self.median * 1e3:7.1f}  {low * 1e3:7.1f} to {high * 1e3:7.1f}"


def numbers(label, output):
    return [float(value) for value in re.findall(rf"^{label}\s+(\S+)", output, re.MULTILINE)]


def run_once(kind, name, steps, result, device):
    workload = WORKLOADS[name]
    command = [sys.executable, "-m", "tests.bench.contender", kind, name]
    if kind == "shardstep-c++":
        command = [BIN / "bench-dense", workload.layers, workload.width]
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host, reserved_port() as port:
        server = host.server() if kind.startswith("shardstep") else None
        processes = host.workers(
            1 if kind == "alone" else WORKERS + kind.endswith("rpc"),
            *command,
            WARM_UP,
            steps,
            SHARDSTEP_SERVERS=server and server.address,
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=port,
            GLOO_SOCKET_IFNAME="lo",
            TP_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS=THREADS,
            BENCH_DEVICE=device,
            **(TUNED_MALLOC if kind.startswith(("tuned", "compute")) else {}),
        )
        output = "".join(process.succeeds(PATIENCE) for process in processes)
        server_peak = server.memory("VmHWM") if server else 0
    result.seconds += numbers("step_seconds", output)
    result.peak = max(result.peak, sum(numbers("VmHWM:", output)) * 1024 + server_peak)
    result.server_peak = max(result.server_peak, server_peak)


def race(name, kinds, rounds, steps, device="cpu"):
    print(f"\n{name}: {WORKERS} workers, Adam, {rounds} rounds of {steps} steps", flush=True)
    results = {kind: Result() for kind in kinds}
    for _ in range(rounds):
        for kind, result in results.items():
            run_once(kind, name, steps, result, device)
    print(f"  {'':28} ms/step      middle half    peak MiB, all processes")
    for kind, result in results.items():
        print(f"  {LABELS[kind]:28} {result.timing()}  {result.peak / MIB:8.0f}")
    return results


def verdict(what, value, unit, at_least=None, at_most=None):
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least:.4g}" if at_most is None else f"at most {at_most:.4g}"
    print(f"  {what}: {value:.2f}{unit} (target {target}{unit}: {'met' if met else 'MISSED'})")
    return met
