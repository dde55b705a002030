"""Elastic jobs beside DDP under torchrun, with workers that die and with one that is slow.

Compute and start-up are modelled by sleeping, since a small host has no core for each worker. The
model, the exchange of gradients, the checkpoints, the kills and the restarts are real. The workers
of both sides are forked from a process that has imported torch, and then sleep for START_UP.

torchrun runs this file as a DDP worker.
"""

import itertools
import os
import re
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import run as torchrun

import shardstep
from tests.bench import report
from tests.bench.race import PATIENCE
from tests.elastic.forks import Forked
from tests.processes import Host, wait_until

SLOT = 0.1
"""Seconds of compute for one slot's batch."""
START_UP = 1.0
"""Seconds from a worker's start to its readiness to join."""
CHECKPOINT_EVERY = 10
KILL_EVERY, KILLS = 20, 4
KILL_STEPS = [KILL_EVERY * (n + 1) + offset for n, offset in enumerate([1, -2, 4, -3][:KILLS])]
"""Spread over the distance to the last checkpoint."""
STEPS = KILL_EVERY * (KILLS + 1)


def log(folder, event):
    with open(folder / "log", "a") as file:
        file.write(f"{event} {time.monotonic()}\n")


def times(folder, event):
    lines = (folder / "log").read_text()
    return [float(when) for when in re.findall(rf"^{event} (\S+)$", lines, re.MULTILINE)]


def start_up():
    time.sleep(START_UP)
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128))
    return model, torch.optim.Adam(model.parameters())


def compute(model, folder, step, seconds, mortal):
    """A slot's forward and backward. A mortal one dies halfway, the first time at a kill step."""
    log(folder, "slot")
    time.sleep(seconds / 2)
    if mortal and step in KILL_STEPS and not (grave := folder / f"died-{step}").exists():
        grave.touch()
        log(folder, "died")
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(seconds / 2)
    model(torch.randn(8, 128)).square().mean().backward()


def elastic_worker(folder, servers, slots, steps, slowness, rank, kills):
    model, adam = start_up()
    settings = {"servers": servers, "slots": slots, "checkpoint_every": CHECKPOINT_EVERY}
    with shardstep.DistributedOptimizer(model, adam, **settings) as optimizer:
        log(folder, "ready")
        wait_until(lambda: len(times(folder, "ready")) >= len(slowness), "the other workers")
        for step, slot in optimizer.job.slots(steps):
            optimizer.zero_grad()
            compute(model, folder, step, SLOT * slowness[rank], kills and slot == slots - 1)
            optimizer.step()
        log(folder, "done")


def ddp_worker(folder, slots, steps, kills, *slowness):
    model, adam = start_up()
    # Or the ranks of a restart can read one another's addresses from the attempt before.
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], dist.TCPStore(*address))
    rank, size = int(os.environ["RANK"]), len(slowness)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    first = 0
    if (path := folder / "checkpoint").exists():
        first, weights, state = torch.load(path)
        model.load_state_dict(weights)
        adam.load_state_dict(state)
    wrapped = nn.parallel.DistributedDataParallel(model)
    seconds, mortal = SLOT * slowness[rank], kills and rank == size - 1
    for step in range(first, steps):
        adam.zero_grad()
        with wrapped.no_sync():
            for _ in range(slots // size - 1):
                compute(wrapped, folder, step, seconds, mortal)
        compute(wrapped, folder, step, seconds, mortal)
        adam.step()
        if rank == 0 and (step + 1) % CHECKPOINT_EVERY == 0:
            torch.save((step + 1, model.state_dict(), adam.state_dict()), folder / "draft")
            (folder / "draft").rename(path)
    log(folder, "done")
    dist.barrier()
    dist.destroy_process_group()


def run_elastic(host, folder, slots, steps, slowness, kills):
    servers = host.server().address

    def start(rank):
        return Forked(host, elastic_worker, folder, servers, slots, steps, slowness, rank, kills)

    workers = [start(rank) for rank in range(len(slowness))]

    def all_have_ended():
        for rank, worker in enumerate(workers):
            if not worker.running() and worker.wait() == -signal.SIGKILL:
                workers[rank] = start(rank)
        return not any(worker.running() for worker in workers)

    wait_until(all_have_ended, "the job to end")
    for worker in workers:
        worker.succeeds()


def launch_torchrun(arguments):
    torchrun.main([str(word) for word in arguments])


def run_ddp(host, folder, slots, steps, slowness, kills):
    arguments = [
        *("--nproc-per-node", len(slowness), "--max-restarts", KILLS, "--monitor-interval", 0.01),
        *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
        *("--log-dir", folder / "torchrun", "--start-method", "fork", "--run-path", __file__),
        *(folder, slots, steps, int(kills), *slowness),
    ]
    variables = {"GLOO_SOCKET_IFNAME": "lo"}
    Forked(host, launch_torchrun, arguments, variables=variables).succeeds(PATIENCE)


def measure(run, slots, steps, slowness, kills):
    """Seconds from the first slot to the last weights, slots repeated, and seconds of absence."""
    with tempfile.TemporaryDirectory() as name, Host(name) as host:
        run(host, folder := Path(name), slots, steps, slowness, kills)
        begun, deaths = times(folder, "slot"), times(folder, "died")
        assert len(deaths) == KILLS * kills
        end = min(times(folder, "done"))
        returns = times(folder, "ready")[len(slowness) :]
    absences = [(died, min(back, end)) for died, back in zip(deaths, returns, strict=False)]
    return end - min(begun), len(begun) - slots * steps, sum(b - a for a, b in absences)


def compare(rounds, slots, steps, slowness, kills):
    """Prints a table, and returns the median results of Shardstep and of DDP."""
    contenders = {"Shardstep": run_elastic, "DDP under torchrun": run_ddp}
    results = {label: [] for label in contenders}
    for _, (label, run) in itertools.product(range(rounds), contenders.items()):
        results[label].append(measure(run, slots, steps, slowness, kills))
    medians = [sorted(runs)[(rounds - 1) // 2] for runs in results.values()]
    rows = []
    for (label, runs), (seconds, repeated, _) in zip(results.items(), medians, strict=True):
        spread = f"{steps / max(runs)[0]:.2f} to {steps / min(runs)[0]:.2f}"
        rows.append([label, f"{steps / seconds:.2f}", spread, str(repeated)])
    report.table(["", "Steps a second", "Slowest to fastest", "Slots repeated"], rows)
    return medians


def failures(rounds):
    workers = 4
    report.title(
        "elastic-failures",
        f"{workers} workers, one killed about every {KILL_EVERY} of {STEPS} steps and "
        f"restarted, a checkpoint every {CHECKPOINT_EVERY}. Sleeping stands for {SLOT} s of "
        f"compute in a slot and {START_UP} s of start-up.",
    )
    (seconds, repeated, absent), (theirs, *_) = compare(rounds, workers, STEPS, [1] * workers, True)
    report.verdict("slots repeated for each kill", repeated / KILLS, "", at_most=1)
    # Slots are whole: while a worker is away, three need two turns for a step's four slots.
    possible = absent / (2 * SLOT) + (seconds - absent) / SLOT
    report.verdict("share of what the live workers could give", 100 * STEPS / possible, "%", 90)
    busy = 100 * STEPS * workers * SLOT / (workers * seconds - absent)
    report.note(f"the same if a slot could be split between workers: {busy:.2f}%")
    report.speed("elastic, workers killed", "DDP under torchrun", theirs / seconds)


def straggler(rounds):
    report.title(
        "elastic-straggler",
        f"3 workers, one 3 times slower, 12 slots. Sleeping stands for {SLOT} s of "
        "compute in a slot.",
    )
    (ours, *_), (theirs, *_) = compare(rounds, 12, 10, [1, 1, 3], False)
    report.speed("elastic, one slow worker", "DDP", theirs / ours, 1.7)


if __name__ == "__main__":
    ddp_worker(Path(sys.argv[1]), *map(int, sys.argv[2:]))
