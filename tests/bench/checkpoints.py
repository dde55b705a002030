"""What a checkpoint costs training, beside torch.save and beside the disk's plain rate.

Run as a module it is one worker, whose rank 0 prints the timings. Everything is written under
TMPDIR, so that chooses the disk.
"""

import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import shardstep
from tests.bench import report
from tests.bench.contender import stepper
from tests.bench.race import MIB, PATIENCE, THREADS, WORKERS, numbers
from tests.bench.workloads import WORKLOADS
from tests.processes import Host

PERIOD = 16
"""Steps from one checkpoint to the next. The later half, when it is over, gives the usual step."""
PERIODS = 3
"""Measured in a round, after one in which the server's memory grows to its full size."""
REPEATS = 3
DENSE = WORKLOADS["dense"]


def timed(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def write_durably(path, write):
    with open(path, "wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


def time_writes(path, write):
    seconds = []
    for _ in range(REPEATS):
        seconds.append(timed(write_durably, path, write))
        path.unlink()
    return seconds


def work(folder):
    model = DENSE.model()
    adam = torch.optim.Adam(model.parameters())
    with shardstep.DistributedOptimizer(model, adam, checkpoint_every=PERIOD) as optimizer:
        step = stepper(DENSE, model, optimizer)
        seconds = [timed(step) for _ in range((PERIODS + 2) * PERIOD - 1)]
        if optimizer.job.rank != 0:
            return
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    for each in seconds:
        print("step_seconds", each)
    # The job is over, so torch.save has the cores and the disk to itself.
    for each in time_writes(Path(folder) / "torch.pt", lambda file: torch.save(state, file)):
        print("torch_seconds", each)


def time_plain_writes(part, path):
    data = memoryview(part.read_bytes())

    def write(file):
        for first in range(0, len(data), MIB):
            file.write(data[first : first + MIB])

    return time_writes(path, write)


def run_round():
    """Lists of seconds by name, a part's size, and the server's peak memory."""
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        server = host.server()
        command = (sys.executable, "-m", "tests.bench.checkpoints", folder)
        variables = {"SHARDSTEP_SERVERS": server.address, "OMP_NUM_THREADS": THREADS}
        output = "".join(w.succeeds(PATIENCE) for w in host.workers(WORKERS, *command, **variables))
        server.expect("closed after")
        part = max(server.folder.glob("jobs/*/*.sst"))
        plain = time_plain_writes(part, Path(folder) / "plain")
        size, peak = part.stat().st_size, server.memory("VmHWM")

    steps = numbers("step_seconds", output)
    saves = dict(re.findall(r"step (\d+) is durable, after (\S+) s", server.output))
    seconds = {"torch": numbers("torch_seconds", output), "plain": plain}
    seconds["at rest"] = [float(saves[str(len(steps))])]
    for saved in range(2 * PERIOD, len(steps), PERIOD):
        period = steps[saved - 1 : saved - 1 + PERIOD]  # From the step that makes that version.
        usual = statistics.median(period[PERIOD // 2 :])
        if float(saves[str(saved)]) > sum(period[: PERIOD // 2]):
            report.note(
                f"saving step {saved} outlasted {PERIOD // 2} steps: its cost is understated"
            )
        for name, value in {
            "usual": usual,
            "pause": period[0] - usual,
            "lost": sum(period[: PERIOD // 2]) - PERIOD // 2 * usual,
            "training": float(saves[str(saved)]),
        }.items():
            seconds.setdefault(name, []).append(value)
    return seconds, size, peak


LABELS = {
    "usual": "a step with no checkpoint under way",
    "pause": "extra time of the step that starts one",
    "lost": "all the time that training loses to one",
    "torch": "torch.save of model and optimizer, fsync",
    "training": "until durable, while training",
    "at rest": "until durable, at close()",
    "plain": "plain write and fsync of the same bytes",
}


def checkpoints(rounds):
    report.title("checkpoints", f"The dense model, {WORKERS} workers, {rounds} rounds of {PERIODS}")
    results, sizes, peaks = zip(*(run_round() for _ in range(rounds)), strict=True)
    median, rows = {}, []
    for name, label in LABELS.items():
        seconds = [each for result in results for each in result[name]]
        median[name] = statistics.median(seconds)
        low, high = min(seconds) * 1e3, max(seconds) * 1e3
        rows.append([label, f"{median[name] * 1e3:.1f}", f"{low:.1f} to {high:.1f}"])
    report.table(["", "Median ms", "Least to most"], rows)
    size = sizes[0] / MIB
    report.note(f"a checkpoint is {size:.0f} MiB; the server peaks at {max(peaks) / MIB:.0f} MiB")
    rates = (f"{size / median[name]:.0f} {name}" for name in ("plain", "at rest", "training"))
    report.note(f"MiB/s: {', '.join(rates)}")
    report.verdict("pause over torch.save's", median["pause"] / median["torch"], "x", at_most=0.2)
    report.note(f"all lost time over torch.save's: {median['lost'] / median['torch']:.2f}x")
    report.verdict(
        "saving rate over the disk's, at rest", median["plain"] / median["at rest"], "x", 0.5
    )
    report.verdict("the same while training", median["plain"] / median["training"], "x", 0.5)


if __name__ == "__main__":
    work(sys.argv[1])
