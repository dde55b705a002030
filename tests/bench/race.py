"""Runs contenders in turns, round after round, so that a noisy neighbour hurts them alike."""

import os
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass, field

from tests.bench import report
from tests.bench.workloads import WORKLOADS
from tests.processes import BIN, Host, reserved_port

WORKERS = 2
WARM_UP = 5
MIB = 2**20
CORES = len(os.sched_getaffinity(0))
THREADS = max(1, CORES // WORKERS)
PATIENCE = 900

# Shardstep raises these itself, so the tuned peers get them too.
TUNED_MALLOC = {
    "MALLOC_MMAP_THRESHOLD_": 2**25,
    "MALLOC_TRIM_THRESHOLD_": 2**31 - 1,
    "MALLOC_ARENA_MAX": 1,
}

# The caller's variables, but for those that would point the benchmark at something else.
TUNING = {
    name: value
    for name, value in os.environ.items()
    if re.fullmatch(r"SHARDSTEP_(?!SERVERS|JOB|MODE|SLOTS|RESUME|TOKEN|KEY|HTTP|TEST).+", name)
}

LABELS = {
    "alone": "one process, fused Adam",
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
    bytes_a_step: float = 0

    @property
    def median(self):
        return statistics.median(self.seconds)

    def timing(self):
        """Two cells: the median in milliseconds, and the middle half."""
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        places = 2 if self.median < 0.01 else 1 if self.median < 0.1 else 0
        median, low, high = (f"{each * 1e3:.{places}f}" for each in (self.median, low, high))
        return median, f"{low} to {high}"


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
            **(TUNED_MALLOC if kind.startswith("tuned") else {}),
            **(TUNING if server else {}),
        )
        output = "".join(process.succeeds(PATIENCE) for process in processes)
        server_peak = server.memory("VmHWM") if server else 0
    result.seconds += numbers("step_seconds", output)
    result.peak = max(result.peak, sum(numbers("VmHWM:", output)) * 1024 + server_peak)
    result.server_peak = max(result.server_peak, server_peak)


def race(name, kinds, rounds, steps, device="cpu", title=None):
    report.title(title or name, f"{WORKERS} workers, Adam, {rounds} rounds of {steps} steps")
    results = {kind: Result() for kind in kinds}
    for _ in range(rounds):
        for kind, result in results.items():
            run_once(kind, name, steps, result, device)
    report.table(
        ["", "Median ms a step", "Middle half", "Sum of the processes' peak MiB"],
        [[LABELS[k], *each.timing(), f"{each.peak / MIB:.0f}"] for k, each in results.items()],
    )
    return results
