"""make bench: Shardstep beside its peers, on the same cores and in the same run."""

import argparse
import tempfile

from tests.bench import elastic, hogwild, sparse
from tests.bench.checkpoint_tool import checkpoint_tool
from tests.bench.checkpoints import checkpoints
from tests.bench.race import LABELS, MIB, PATIENCE, WORKERS, Result, numbers, race, verdict
from tests.bench.workloads import WORKLOADS
from tests.processes import BIN, Host


def dense(rounds):
    results = race("dense", [kind for kind in LABELS if kind != "alone"], rounds, steps=12)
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
            job = {"SHARDSTEP_SERVERS": server.address, "SHARDSTEP_JOB": steps}
            for worker in host.workers(WORKERS, *command, **job):
                worker.succeeds(PATIENCE)
            peaks.append(server.memory("VmHWM") / MIB)
    print(f"  peak after a job of 1,000 steps: {peaks[0]:.1f} MiB; of 10,000: {peaks[1]:.1f} MiB")
    verdict("growth", peaks[1] - peaks[0], " MiB", at_most=2)


BENCHMARKS = {
    "dense": dense,
    "many-tensors": many_tensors,
    "kernel": kernel,
    "memory": memory,
    "checkpoints": checkpoints,
    "checkpoint-tool": checkpoint_tool,
    "hogwild-accuracy": hogwild.hogwild_accuracy,
    "hogwild-straggler": hogwild.straggler,
    "sparse": sparse.sparse,
    "spill": sparse.spill,
    "elastic-failures": elastic.failures,
    "elastic-straggler": elastic.straggler,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark is named {unknown.pop()}")
    for name in arguments.names or BENCHMARKS:
        BENCHMARKS[name](arguments.rounds)
