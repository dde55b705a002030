"""make bench: Shardstep beside its peers, on the same cores and in the same run.

Contenders take turns, round after round, so that a noisy neighbour hurts them alike.
"""

import argparse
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
    return [float(value) for value in re.findall(rf"^{label} (\S+)$", output, re.MULTILINE)]


def run_once(kind, name, steps, result):
    workload = WORKLOADS[name]
    command = [sys.executable, "-m", "tests.bench.contender", kind, name]
    if kind == "shardstep-c++":
        command = [BIN / "bench-dense", workload.layers, workload.width]
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host, reserved_port() as port:
        server = host.server() if kind.startswith("shardstep") else None
        processes = host.workers(
            WORKERS + kind.endswith("rpc"),
            *command,
            WARM_UP,
            steps,
            SHARDSTEP_SERVERS=server and server.address,
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=port,
            GLOO_SOCKET_IFNAME="lo",
            TP_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS=THREADS,
            **(TUNED_MALLOC if kind.startswith(("tuned", "compute")) else {}),
        )
        output = "".join(process.succeeds(PATIENCE) for process in processes)
        server_peak = server.memory("VmHWM") if server else 0
    result.seconds += numbers("step_seconds", output)
    result.peak = max(result.peak, sum(numbers("peak_kib", output)) * 1024 + server_peak)
    result.server_peak = max(result.server_peak, server_peak)


def race(name, kinds, rounds, steps):
    print(f"\n{name}: {WORKERS} workers, Adam, {rounds} rounds of {steps} steps", flush=True)
    results = {kind: Result() for kind in kinds}
    for _ in range(rounds):
        for kind, result in results.items():
            run_once(kind, name, steps, result)
    print(f"  {'':28} ms/step      middle half    peak MiB, all processes")
    for kind, result in results.items():
        print(f"  {LABELS[kind]:28} {result.timing()}  {result.peak / MIB:8.0f}")
    return results


def verdict(what, value, unit, at_least=None, at_most=None):
    met = value >= at_least if at_most is None else value <= at_most
    target = f"at least {at_least:.4g}" if at_most is None else f"at most {at_most:.4g}"
    print(f"  {what}: {value:.2f}{unit} (target {target}{unit}: {'met' if met else 'MISSED'})")


def dense(rounds):
    results = race("dense", LABELS, rounds, steps=12)
    ours = results["shardstep-c++"]
    for kind, peer in (("rpc", "the RPC server"), ("tuned-rpc", "it with tuned malloc")):
        verdict(f"C++ speed over {peer}", results[kind].median / ours.median, "x", 1.15)
    verdict("C++ speed over default DDP", results["ddp"].median / ours.median, "x", 1.5)
    print(f"  C++ speed over tuned DDP: {results['tuned-ddp'].median / ours.median:.2f}x")
    verdict("Python time over C++", results["shardstep"].median / ours.median, "x", at_most=1.05)
    copies = 2 + 2 + WORKERS  # Weight versions, Adam's moments, staging.
    budget = 1.25 * copies * WORKLOADS["dense"].parameter_bytes() / MIB + 64
    verdict("server peak memory", ours.server_peak / MIB, " MiB", at_most=budget)


def many_tensors(rounds):
    results = race("many-tensors", ["ddp", "tuned-ddp", "shardstep"], rounds, steps=40)
    ours = results["shardstep"].median
    verdict("speed over default DDP", results["ddp"].median / ours, "x", 1.0)
    print(f"  speed over tuned DDP: {results['tuned-ddp'].median / ours:.2f}x")


def kernel(rounds):
    elements = WORKLOADS["dense"].parameter_bytes() // 4
    print(f"\nkernel: the sum of two gradients and Adam, {elements} values, one thread")
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        output = host.start(BIN / "bench-kernel", elements, 10 * rounds).succeeds(PATIENCE)
    ours, theirs = (Result(numbers(f"{who}_seconds", output)) for who in ("shardstep", "torch"))
    print(f"  {'torch add, div, fused Adam':28} {theirs.timing()}")
    print(f"  {'Shardstep':28} {ours.timing()}")
    verdict("speed over torch", theirs.median / ours.median, "x", 1.4)


def memory(_rounds):
    print("\nmemory: a server over 10,000 small steps")
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        server = host.server()
        peaks = []
        for steps in (1000, 10000):
            command = [BIN / "bench-dense", 2, 256, steps, 0]
            for worker in host.workers(WORKERS, *command, SHARDSTEP_SERVERS=server.address):
                worker.succeeds(PATIENCE)
            peaks.append(server.memory("VmHWM") / MIB)
    print(f"  peak after a job of 1,000 steps: {peaks[0]:.1f} MiB; of 10,000: {peaks[1]:.1f} MiB")
    verdict("growth", peaks[1] - peaks[0], " MiB", at_most=2)


BENCHMARKS = {"dense": dense, "many-tensors": many_tensors, "kernel": kernel, "memory": memory}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {unknown.pop()}")
    for name in arguments.names or BENCHMARKS:
        BENCHMARKS[name](arguments.rounds)
