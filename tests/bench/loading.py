"""An elastic job beside DDP, when loading the data is what takes the time."""

import itertools
import multiprocessing
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import shardstep
from tests.bench import report
from tests.bench.race import PATIENCE
from tests.elastic.forks import Forked
from tests.processes import Host, wait_until

SAMPLE = 0.02
"""Seconds to load one."""
BATCH, STEPS = 8, 100
COMPUTE = 0.02
"""Seconds for a batch's forward and backward."""
LAYOUTS = [(2, 2, 2), (3, 3, 4), (3, 6, 2)]
"""Workers, slots, and loader workers for each worker."""


class Slow:
    def __init__(self, slots):
        self.length = BATCH * STEPS * slots

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        time.sleep(SAMPLE)
        return torch.randn(128)


def start_up():
    multiprocessing.set_start_method("fork", force=True)
    model = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 128))
    return model, torch.optim.Adam(model.parameters())


def compute(model, batch):
    time.sleep(COMPUTE)
    model(batch).square().mean().backward()


def elastic_worker(folder, rank, workers, slots, loaders, servers):
    model, adam = start_up()
    with shardstep.DistributedOptimizer(model, adam, servers=servers, slots=slots) as optimizer:
        (folder / f"ready-{rank}").touch()
        wait_until(lambda: len(list(folder.glob("ready-*"))) == workers, "the other workers")
        began = time.monotonic()
        for batch in optimizer.job.loader(Slow(slots), BATCH, epochs=1, num_workers=loaders):
            optimizer.zero_grad()
            compute(model, batch)
            optimizer.step()
        print("took", time.monotonic() - began)


def ddp_worker(folder, rank, workers, slots, loaders, _servers):
    model, adam = start_up()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=workers)
    wrapped, data = nn.parallel.DistributedDataParallel(model), Slow(slots)
    began = time.monotonic()
    batches = iter(DataLoader(data, BATCH, sampler=DistributedSampler(data), num_workers=loaders))
    for _ in range(STEPS):
        adam.zero_grad()
        with wrapped.no_sync():
            for batch in itertools.islice(batches, slots // workers - 1):
                compute(wrapped, batch)
        compute(wrapped, next(batches))
        adam.step()
    print("took", time.monotonic() - began)
    dist.barrier()
    dist.destroy_process_group()


def steps_per_second(worker, layout):
    with tempfile.TemporaryDirectory() as name, Host(name) as host:
        arguments = (*layout, host.server().address)
        variables = {"GLOO_SOCKET_IFNAME": "lo"}
        processes = [
            Forked(host, worker, Path(name), rank, *arguments, variables=variables)
            for rank in range(layout[0])
        ]
        times = [re.search(r"took (\S+)", each.succeeds(PATIENCE))[1] for each in processes]
    return STEPS / max(map(float, times))


def loading(rounds):
    report.title(
        "elastic-loading",
        f"{STEPS} steps with batches of {BATCH}, from a data set that sleeps {SAMPLE * 1e3:.0f} ms "
        f"for each sample. Sleeping stands for {COMPUTE * 1e3:.0f} ms of compute in a slot. The "
        "time includes starting the loader workers.",
    )
    rows, ratios = [], []
    for layout in LAYOUTS:
        runs = [
            [steps_per_second(worker, layout) for worker in (elastic_worker, ddp_worker)]
            for _ in range(rounds)
        ]
        ours, theirs = map(statistics.median, zip(*runs, strict=True))
        ratios.append(ours / theirs)
        rows.append([*map(str, layout), f"{ours:.2f}", f"{theirs:.2f}", f"{ratios[-1]:.2f}x"])
    header = ["Workers", "Slots", "Loader workers each", "Shardstep, steps/s", "DDP, steps/s"]
    report.table([*header, "Ratio"], rows)
    report.speed("elastic, slow data set, the worst layout", "DDP", min(ratios), 0.9)
