"""Trains an elastic job twice, the second time while killing its workers and servers.

Fails unless the faults struck in the middle of steps and both runs end with the same weights.
"""

import argparse
import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

SERVERS, WORKERS, SLOTS = 2, 3, 4
VICTIMS = ["worker 0", "server 1", "worker 1", "worker 2", "server 0"]
FAULTS = 10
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


def label_of(pid: int) -> str | None:
    """What `shardstep run` calls that process."""
    program, *flags = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    if program.endswith("shardstep-server"):
        folder = next(flag for flag in flags if flag.startswith("--data-dir="))
        return f"server {folder.rpartition('-')[2]}"
    rank = re.search(rb"(?:^|\0)RANK=(\d+)", Path(f"/proc/{pid}/environ").read_bytes())
    return f"worker {int(rank[1])}" if rank and program.endswith("shardstep-worker") else None


def kill(launcher: int, victim: str) -> None:
    for pid in descendants(launcher):
        with contextlib.suppress(OSError):
            if label_of(pid) == victim:
                # A worker that was waiting for a slot is given one meanwhile, and dies with it.
                os.kill(pid, signal.SIGSTOP)
                time.sleep(0.2)
                os.kill(pid, signal.SIGKILL)


def train(args: argparse.Namespace, victims: Iterator[str]) -> str:
    """Returns the run's output. The victims are killed at even distances over its steps."""
    command = [
        *(args.bin / "shardstep", "run", "--servers", SERVERS, "--workers", WORKERS),
        *("--slots", SLOTS, "--checkpoint-every", 10, "--max-restarts", FAULTS, "--job", "chaos"),
        *("--", args.bin / "shardstep-worker", "--model", "cnn", "--data", args.data),
        *("--steps", args.steps, "--batch-size", 32, "--lr", 3e-3, "--schedule", "cosine"),
        *("--clip", 1, "--log-every", 1, "--eval-every", args.steps),
    ]
    distance = max(args.steps // (FAULTS + 2), 2)
    due = distance
    lines = []
    with subprocess.Popen(
        [str(word) for word in command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        for line in run.stdout or ():
            lines.append(line)
            if re.search(f"was killed|{REPEATED}|{RESUMED}|test accuracy", line):
                print(" ", line, end="", flush=True)
            step = re.search(r"\] step (\d+)/", line)
            if step and int(step[1]) >= due and (victim := next(victims, None)):
                kill(run.pid, victim)
                due = int(step[1]) + distance
    if run.returncode != 0:
        sys.exit(f"{''.join(lines[-40:])}chaos: the run exited with {run.returncode}")
    return "".join(lines)


def digest(output: str) -> str:
    digests = set(re.findall(r"weight digest: (\w+)", output))
    if len(digests) != 1:
        sys.exit(f"chaos: the workers of one run ended with the digests {sorted(digests)}")
    return str(digests.pop())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path(__file__).parent.parent / "build/bin")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()

    print(f"Training on {SERVERS} servers and {WORKERS} workers, with {SLOTS} slots.", flush=True)
    calm = digest(train(args, iter(())))
    print("Training again, and killing them.", flush=True)
    output = train(args, itertools.islice(itertools.cycle(VICTIMS), FAULTS))
    print(f"\nundisturbed: {calm}\nwith faults: {digest(output)}")
    if digest(output) != calm:
        sys.exit("chaos: the weights differ")
    log = "".join(re.findall(r"\[server 0\] (.*\n)", output))
    # Slots are also repeated when their workers give up on a lost server.
    died_in_a_slot = rf'worker "[^"]*" disconnected.*\n.*{REPEATED}'
    for role, sign in (("worker", died_in_a_slot), ("server", RESUMED)):
        if f"restarting {role}" not in output or not re.search(sign, log):
            sys.exit(f"chaos: no fault struck a {role} in the middle of a step")
    workers, servers = (output.count(f"restarting {role}") for role in ("worker", "server"))
    print(f"The same weights, after {workers} restarts of workers and {servers} of servers.")


if __name__ == "__main__":
    main()
