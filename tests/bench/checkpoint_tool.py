"""shardstep-ckpt's peak memory on a large checkpoint, and the rate at which parts are written."""

import argparse
import contextlib
import os
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch

from tests.bench import report
from tests.bench.race import MIB, PATIENCE
from tests.processes import Host
from tests.storage.checkpoints import TOOL, Job, parts

SHARDS = 3


def large_job(gigabytes):
    """Two thirds are one tensor, a sixth is a tensor with Adam's state, and a sixth is a table."""
    unit = int(gigabytes * 1e9) // 4 // 18
    rows = 3 * unit // 130
    job = Job().add("huge", torch.rand(12 * unit)).add("trained", *torch.rand(3, unit))
    ids = torch.arange(rows) * 7919
    return job.add_rows("table", ids, *torch.rand(2, rows, 64), row_optimizer="Adagrad")


def peak_and_seconds(host, *arguments):
    start, peak = time.monotonic(), 0
    tool = host.start(TOOL, *arguments)
    while tool.running():
        with contextlib.suppress(OSError, TypeError):  # It has just ended.
            peak = tool.memory("VmHWM")
        time.sleep(0.001)
    tool.succeeds(PATIENCE)
    return peak, time.monotonic() - start


def plain_write_seconds(path, size):
    block = os.urandom(MIB)
    start = time.monotonic()
    with open(path, "wb", buffering=0) as file:
        for _ in range(size // MIB):
            file.write(block)
        os.fsync(file.fileno())
    seconds = time.monotonic() - start
    path.unlink()
    return seconds


def save_rate(host, folder, rounds):
    command = Job().add("w", *torch.rand(3, 25_000_000)).command(folder, folder / "rate", shards=1)
    ours, plain = [], []
    for _ in range(rounds):
        os.sync()
        output = host.start(*command).succeeds(PATIENCE)
        ours.append(float(re.search(r"saved in (\S+) s", output)[1]))
        size = parts(folder / "rate")[0].stat().st_size
        shutil.rmtree(folder / "rate")
        os.sync()
        plain.append(plain_write_seconds(folder / "plain", size))
    ours, plain = (size / 1e6 / statistics.median(seconds) for seconds in (ours, plain))
    report.note(
        f"a part of {size / 1e6:.0f} MB: {ours:.0f} MB/s; write and fsync: {plain:.0f} MB/s"
    )
    report.verdict("rate over the plain write", ours / plain, "x", 0.5)


def checkpoint_tool(rounds, gigabytes=3.0):
    report.title("checkpoint-tool", f"{gigabytes:g} GB on {SHARDS} shards")
    with tempfile.TemporaryDirectory() as name, Host(name) as host:
        folder = Path(name)
        run, file = folder / "run", folder / "model.safetensors"
        save_rate(host, folder, rounds)
        large_job(gigabytes).save(run, shards=SHARDS)
        commands = {
            "list": ["list", run],
            "show": ["show", run],
            "show --tensor": ["show", run, "--tensor", "huge"],
            "verify": ["verify", run],
            "export": ["export", run, "--optimizer", "--out", file],
            "diff": ["diff", run, file, "--optimizer"],
            "reshard": ["reshard", run, "--shards", 5],
            "import": ["import", run, "--job", "new", "--from", file],
        }
        peaks, rows = [], []
        for label, arguments in commands.items():
            peak, seconds = peak_and_seconds(host, *arguments)
            peaks.append(peak / MIB)
            rows.append([f"`{label}`", f"{peaks[-1]:.1f}", f"{seconds:.1f}"])
    report.table(["", "Peak MiB", "Seconds"], rows)
    report.verdict("highest peak memory", max(peaks), " MiB", at_most=256)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.bench.checkpoint_tool", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, default=3.0)
    checkpoint_tool(**vars(parser.parse_args()))
