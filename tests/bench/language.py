"""A small GPT that learns real text, byte by byte, under DDP or Shardstep."""

import copy
import functools
import gzip
import json
import math
import os
import secrets
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardstep
from tests.bench.race import PATIENCE
from tests.bench.report import Skipped
from tests.bench.turns import HERE, start_server
from tests.bench.workloads import SmallGpt
from tests.elastic.forks import Forked
from tests.processes import Host, reserved_port

TEXT = Path("/usr/share/dictd/foldoc.dict.dz")
"""The Free On-line Dictionary of Computing, by Denis Howe, under the GNU FDL."""
GPT = SmallGpt(batch=4, context=32, layers=2, width=128, vocabulary=256)
STEPS, WARM_UP, EVALUATE_EVERY = 4000, 100, 400
RATE = 1e-3
VALIDATION_BATCHES = 24
SETTING = (
    f"A GPT of {GPT.layers} layers and width {GPT.width}, {STEPS:,} steps of {GPT.batch} x "
    f"{GPT.context} bytes on each worker"
)


@dataclass
class Run:
    options: dict | None
    """For the DistributedOptimizer. None is DDP."""
    workers: int = 2
    seed: int = 0
    rate: float = RATE
    batch: int = GPT.batch
    steps: int = STEPS
    kill_every: int = 0
    """Steps after which one of the workers but the first is killed, and replaced."""
    worker_hosts: list = field(default_factory=list)
    server_hosts: list = field(default_factory=lambda: [HERE])


@functools.cache
def _text():
    """Every 20th block of 4 KiB is held out."""
    text = torch.frombuffer(bytearray(gzip.decompress(TEXT.read_bytes())), dtype=torch.uint8)
    blocks = text[: len(text) // (20 * 4096) * 20 * 4096].view(-1, 20, 4096)
    return blocks[:, 1:].flatten(), blocks[:, 0].flatten()


def _loss(model, text, rows, seed):
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - GPT.context, (rows, 1), generator=generator)
    ids = text[starts + torch.arange(GPT.context + 1)].long()
    return nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def _train(run, place):
    place.enter()
    torch.set_flush_denormal(True)
    rank = int(os.environ["RANK"])
    model = plain = GPT.model(run.seed)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)
    if run.options is None:
        dist.init_process_group("gloo")
        model = DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True, bucket_cap_mb=1
        )
        clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()))
    else:
        optimizer = shardstep.DistributedOptimizer(model, optimizer, **run.options)
        clip = optimizer.clip_grad_norm_
    training, held_out = _text()
    step, began, kept = 0 if run.options is None else optimizer.job.step, time.monotonic(), []
    while step < run.steps:
        decay = (1 + math.cos(math.pi * step / run.steps)) / 2
        optimizer.param_groups[0]["lr"] = run.rate * min((step + 1) / WARM_UP, decay)
        optimizer.zero_grad()
        _loss(model, training, run.batch, (run.seed * run.steps + step) * 64 + rank).backward()
        clip(1.0)
        optimizer.step()
        step = step + 1 if run.options is None else optimizer.job.step
        if step == run.steps and run.options is not None:
            optimizer.close()
        if rank == 0 and step % EVALUATE_EVERY == 0:
            kept.append((step, time.monotonic() - began, copy.deepcopy(plain.state_dict())))
        if rank == 0 and step % 10 == 0:
            print(f"at step {step}.")
    if run.options is not None:
        optimizer.close()
    curve = []
    for step, seconds, state in kept:
        plain.load_state_dict(state)
        with torch.no_grad():
            curve.append(
                (
                    step,
                    seconds,
                    statistics.mean(
                        _loss(plain, held_out, 32, i).item() for i in range(VALIDATION_BATCHES)
                    ),
                )
            )
    print("curve", json.dumps(curve))


def learn(run):
    """The first worker's step, seconds and validation loss, now and then and at the end."""
    if not TEXT.exists():
        raise Skipped("it needs a text: apt-get install dict-foldoc")
    places = run.worker_hosts or [HERE] * run.workers
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host, reserved_port() as port:
        variables = {
            "MASTER_ADDR": places[0].address,
            "MASTER_PORT": port,
            "WORLD_SIZE": len(places),
            "GLOO_SOCKET_IFNAME": places[0].interface,
        }
        if run.options is not None:
            variables["SHARDSTEP_TOKEN"] = secrets.token_hex(32)
            variables["SHARDSTEP_SERVERS"] = ",".join(
                start_server(host, place, Path(folder, str(shard)), variables).address
                for shard, place in enumerate(run.server_hosts)
            )

        def start(rank):
            return Forked(host, _train, run, places[rank], variables=variables | {"RANK": rank})

        workers = [start(rank) for rank in range(len(places))]
        for kills, step in enumerate(
            range(run.kill_every, run.steps, run.kill_every) if run.kill_every else ()
        ):
            workers[0].expect(rf"at step {step}\.")
            rank = 1 + kills % (len(workers) - 1)
            assert workers[rank].running(), workers[rank].output
            workers[rank].kill()
            workers[rank] = start(rank)
        output, *_ = [each.succeeds(PATIENCE) for each in workers]
    assert "reconnects to the job" not in output and "too late" not in output, output
    return json.loads(output.rpartition("curve")[2])
