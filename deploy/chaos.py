"""Trains jobs twice, the second time while killing their processes.

An elastic job loses workers, and servers that come back with their folders. Then a fixed and an
elastic job with replicas lose each server in turn, folder and all. It fails unless the faults
struck, and the weights are those of the undisturbed runs.
"""

import argparse
import contextlib
import itertools
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

SERVERS, WORKERS, SLOTS = 2, 3, 4
VICTIMS = ["worker 0", "server 1", "worker 1", "worker 2", "server 0"]
FAULTS = 10
REPLICATED_SERVERS = 3
STEPS_PER_LOSS = 30
REPEATED, RESUMED = "will be repeated", "resumed at step"


def descendants(ancestor: int) -> list[int]:
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
    family = [ancestor]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    return family[1:]


def folder_of(pid: int) -> str | None:
    """A server's data folder."""
    program, *flags = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    if not program.endswith("shardstep-server"):
        return None
    return next(flag for flag in flags if flag.startswith("--data-dir=")).partition("=")[2]


def label_of(pid: int) -> str | None:
    """What `shardstep run` calls that process."""
    if folder := folder_of(pid):
        return f"server {folder.rpartition('-')[2]}"
    program = Path(f"/proc/{pid}/cmdline").read_text().partition("\0")[0]
    rank = re.search(rb"(?:^|\0)RANK=(\d+)", Path(f"/proc/{pid}/environ").read_bytes())
    return f"worker {int(rank[1])}" if rank and program.endswith("shardstep-worker") else None


def kill(launcher: int, victim: str, meanwhile: Callable[[int], object]) -> None:
    """Stops the victim, calls `meanwhile` with its process id, and kills it."""
    for pid in descendants(launcher):
        with contextlib.suppress(OSError):
            if label_of(pid) == victim:
                os.kill(pid, signal.SIGSTOP)
                meanwhile(pid)
                os.kill(pid, signal.SIGKILL)


class Kills:
    """Kills workers and servers, at even distances over the steps."""

    def __init__(self, steps: int) -> None:
        self._victims: Iterator[str] = itertools.islice(itertools.cycle(VICTIMS), FAULTS)
        self._distance = self._due = max(steps // (FAULTS + 2), 2)

    def __call__(self, launcher: int, line: str) -> None:
        step = re.search(r"\] step (\d+)/", line)
        if step and int(step[1]) >= self._due and (victim := next(self._victims, None)):
            # A worker that was waiting for a slot is given one meanwhile, and dies with it.
            kill(launcher, victim, lambda _: time.sleep(0.2))
            self._due = int(step[1]) + self._distance


class Losses:
    """Kills each server in turn and deletes its folder, soon after the job has all its copies."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.struck = 0
        self._term = 0
        self._awaited: str | None = None
        """The server whose word of the copies counts."""

    def __call__(self, launcher: int, line: str) -> None:
        server = line.partition("]")[0]
        if (term := re.search(r"coordinating term (\d+)", line)) and int(term[1]) > self._term:
            self._term = int(term[1])
            self._awaited = None if "without" in line else server
        if server != self._awaited or "every shard has its" not in line:
            return
        self._awaited = None
        if self.struck < self._count:
            time.sleep(random.uniform(0, 0.05))
            victim = f"server {self.struck % REPLICATED_SERVERS}"
            kill(launcher, victim, lambda pid: shutil.rmtree(folder_of(pid) or ""))
            self.struck += 1


def train(
    args: argparse.Namespace,
    flags: tuple[object, ...],
    steps: int,
    strike: Callable[[int, str], None] = lambda launcher, line: None,
) -> str:
    """Returns the run's output, of which `strike` sees each line."""
    command = [
        *(args.bin / "shardstep", "run", "--workers", WORKERS, "--job", "chaos", *flags),
        *("--", args.bin / "shardstep-worker", "--model", "cnn", "--data", args.data),
        *("--steps", steps, "--batch-size", 32, "--lr", 3e-3, "--schedule", "cosine"),
        *("--clip", 1, "--log-every", 1, "--eval-every", steps),
    ]
    lines = []
    with subprocess.Popen(
        [str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        for line in run.stdout or ():
            lines.append(line)
            if re.search(f"was killed|{REPEATED}|{RESUMED}|test accuracy", line):
                print(" ", line, end="", flush=True)
            strike(run.pid, line)
    if run.returncode != 0:
        sys.exit(f"{''.join(lines[-40:])}chaos: the run exited with {run.returncode}")
    return "".join(lines)


def digest(output: str) -> str:
    digests = set(re.findall(r"weight digest: (\w+)", output))
    if len(digests) != 1:
        sys.exit(f"chaos: the workers of one run ended with the digests {sorted(digests)}")
    return str(digests.pop())


def compare(calm: str, output: str) -> None:
    print(f"\nundisturbed: {digest(calm)}\nwith faults: {digest(output)}")
    if digest(output) != digest(calm):
        sys.exit("chaos: the weights differ")


def kill_processes(args: argparse.Namespace) -> None:
    print(f"Training on {SERVERS} servers and {WORKERS} workers, with {SLOTS} slots.", flush=True)
    flags = ("--servers", SERVERS, "--slots", SLOTS, "--checkpoint-every", 10)
    calm = train(args, flags, args.steps)
    print("Training again, and killing them.", flush=True)
    output = train(args, (*flags, "--max-restarts", FAULTS), args.steps, Kills(args.steps))
    compare(calm, output)
    log = "".join(re.findall(r"\[server 0\] (.*\n)", output))
    # Slots are also repeated when their workers give up on a lost server.
    died_in_a_slot = rf'worker "[^"]*" disconnected.*\n.*{REPEATED}'
    for role, sign in (("worker", died_in_a_slot), ("server", RESUMED)):
        if f"restarting {role}" not in output or not re.search(sign, log):
            sys.exit(f"chaos: no fault struck a {role} in the middle of a step")
    workers, servers = (output.count(f"restarting {role}") for role in ("worker", "server"))
    print(f"The same weights, after {workers} restarts of workers and {servers} of servers.")


def lose_servers(args: argparse.Namespace, kind: str, *flags: object) -> None:
    steps = STEPS_PER_LOSS * (args.losses + 2)
    flags = ("--servers", REPLICATED_SERVERS, *flags)
    print(f"\nTraining {kind} job on {REPLICATED_SERVERS} servers.", flush=True)
    calm = train(args, flags, steps)
    print("Training it again with replicas, and deleting its servers.", flush=True)
    losses = Losses(args.losses)
    output = train(args, (*flags, "--replicas", 2, "--max-restarts", args.losses), steps, losses)
    compare(calm, output)
    if losses.struck < args.losses:
        sys.exit(f"chaos: the run was over after {losses.struck} of {args.losses} losses")
    if "restarting worker" in output or re.search(rf"{RESUMED} \d+:", output):
        sys.exit("chaos: a worker was restarted, or the job went back to a checkpoint")
    print(f"The same weights, after {losses.struck} lost servers. No worker was restarted.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path(__file__).parent.parent / "build/bin")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=400, help="of the job without replicas")
    parser.add_argument("--losses", type=int, default=30, help="of servers, for each other job")
    args = parser.parse_args()
    kill_processes(args)
    lose_servers(args, "a fixed")
    lose_servers(args, "an elastic", "--slots", SLOTS)


if __name__ == "__main__":
    main()
