"""What a Python script keeps in checkpoints beside the weights, and gets out of them."""

import collections
import contextlib
import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn, optim

import shardstep
from tests.parity.net import CHUNK_BYTES, Net, batches
from tests.processes import tool

SCHEDULES = {
    "recursive": lambda o: optim.lr_scheduler.MultiStepLR(o, [3, 10, 12], 0.5),
    "one cycle": lambda o: optim.lr_scheduler.OneCycleLR(o, 0.05, total_steps=30),
    "warm-up": lambda o: optim.lr_scheduler.LambdaLR(o, lambda step: min(1, (step + 1) / 15)),
}
LARGE = 3_000_000
"""Bytes of state that come with only every sixteenth step."""


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


def run(job, until, schedule, ballast=0, fail=False, **settings):
    """Trains with a scheduler, a scaler that overflows, and a state of each rank's own."""
    model = Net(dist.get_rank())
    optimizer = shardstep.DistributedOptimizer(
        model,
        optim.AdamW(model.parameters(), lr=0.01),
        job=os.environ["SHARDSTEP_JOB"] + job,
        chunk_bytes=CHUNK_BYTES,
        resume="allow",
        **settings,
    )
    scheduler = SCHEDULES[schedule](optimizer)
    scaler = shardstep.GradScaler("cpu", growth_interval=4)
    box = Box({"sum": 0.0, "ballast": bytes(ballast)})
    for name, state in (("scheduler", scheduler), ("scaler", scaler), ("box", box)):
        optimizer.job.register_state(name, state)
    inputs, targets = batches(dist.get_rank())
    first = optimizer.job.step
    with optimizer:
        for step in range(first, until):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs[step]), targets[step])
            scaler.scale(loss * (np.inf if step == 6 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            box.value["sum"] += loss.item()
        if fail:
            dist.barrier()
            raise KeyError
    return first, optimizer.job.digest(), scaler.get_scale(), box.value["sum"]


def stop_and_resume(schedule, ballast, fail, settings, expected_step):
    whole = run("-whole", 20, schedule)
    with pytest.raises(KeyError) if fail else contextlib.nullcontext():
        run("-split", 10, schedule, ballast, fail, **settings)
    dist.barrier()
    first, *rest = run("-split", 20, schedule, ballast, **settings)
    assert (first, *rest) == (expected_step, *whole[1:])
    return rest[-1]


@pytest.mark.parametrize(
    ("schedule", "ballast", "fail", "settings", "expected_step"),
    [
        *((schedule, 0, False, {}, 10) for schedule in SCHEDULES),
        ("recursive", LARGE, False, {}, 10),
        # What goes with step 10 was never told. Large state is told after 1, 2, 4 and 8 steps, and
        # for a checkpoint.
        ("recursive", 200_000, True, {}, 9),
        ("recursive", LARGE, True, {}, 8),
        ("one cycle", LARGE, True, {"checkpoint_every": 9}, 9),
    ],
)
def test_registered_state_resumes_to_the_bit(
    pair, schedule, ballast, fail, settings, expected_step
):
    sums = pair.run(stop_and_resume, schedule, ballast, fail, settings, expected_step)
    assert sums[0] != sums[1]


def checkpoint_from_rank_0_alone(ballast):
    model = nn.Linear(2, 2)
    with shardstep.DistributedOptimizer(model, optim.SGD(model.parameters(), lr=0.1)) as optimizer:
        if ballast is not None:
            optimizer.job.register_state("box", Box(bytes(ballast)))
        for step in range(1, 4):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            if dist.get_rank() == 0:
                optimizer.job.checkpoint()
                servers = ("--servers", os.environ["SHARDSTEP_SERVERS"])
                jobs = tool("jobs", "list", *servers, "--json", program="shardstep")
                assert [job["step"] for job in jobs if job["name"] == optimizer.job.name] == [step]
            if ballast is None:
                dist.barrier()


@pytest.mark.parametrize("ballast", [None, 10, LARGE])
def test_one_rank_alone_may_ask_for_a_checkpoint(pair, ballast):
    pair.run(checkpoint_from_rank_0_alone, ballast)


@pytest.fixture
def wrap(two):
    def make(model, stock=None, **settings):
        stock = stock or optim.Adam(model.parameters())
        servers = [server.address for server in two]
        settings = {"resume": "allow"} | settings
        return shardstep.DistributedOptimizer(model, stock, servers=servers, **settings)

    return make


def step(model, optimizer, count=1):
    inputs, targets = batches(0)
    for _ in range(count):
        optimizer.zero_grad()
        number = optimizer.job.step
        nn.functional.mse_loss(model(inputs[number]), targets[number]).backward()
        optimizer.step()


def test_state_comes_back_with_its_types(wrap):
    value = {
        "numbers": [0, -(2**70), 0.1, float("inf"), True, None],
        "random": random.getstate(),
        (1, "key"): collections.OrderedDict(b=b"\n\0", a={"é\n", frozenset([1])}),
        "counts": collections.Counter({3: 2}),
        "recent": collections.deque([1], maxlen=5),
    }
    arrays = {
        "strided": torch.arange(6).reshape(2, 3).t(),
        "half": torch.tensor(1.5, dtype=torch.bfloat16),
        "empty": torch.zeros(0, 2, dtype=torch.bool),
        "generator": torch.get_rng_state(),
        "numpy": np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        "scalar": np.float32(0.1),
    }
    with wrap(Net(0)) as optimizer:
        optimizer.job.register_state("box", Box((value, arrays)))
    with wrap(Net(0)):
        pass  # A run that does not ask for it must not lose it.
    box = Box()
    with wrap(Net(0)) as optimizer:
        optimizer.job.register_state("box", box)
    assert box.value[0] == value
    assert [type(each) for each in box.value[0].values()] == list(map(type, value.values()))
    assert box.value[0]["recent"].maxlen == 5
    torch.testing.assert_close(box.value[1], arrays, rtol=0, atol=0)


def test_state_that_is_not_data_is_refused_at_once(wrap):
    model = Net(0)
    with wrap(model) as optimizer:
        register = optimizer.job.register_state
        with pytest.raises(shardstep.UsageError, match=r"""of "box"\['f'\]\[0\] is a function"""):
            register("box", Box({"f": [step]}))
        with pytest.raises(shardstep.UsageError, match="has no state_dict"):
            register("box", {})
        with pytest.raises(shardstep.UsageError, match="is an optimizer"):
            register("box", optimizer)
        register("box", Box(1))
        with pytest.raises(shardstep.UsageError, match="already registered"):
            register("box", Box(2))
        step(model, optimizer)


def test_hyperparameters_come_back_unless_the_script_changed_them(wrap, capfd):
    model = Net(0)
    with wrap(model, optim.Adam(model.parameters(), lr=0.1)) as optimizer:
        step(model, optimizer)
        optimizer.param_groups[0].update(lr=0.05, betas=(0.5, 0.9))
    with wrap(model, optim.Adam(model.parameters(), lr=0.1, weight_decay=0.2)) as optimizer:
        group = optimizer.param_groups[0]
        assert (group["lr"], group["betas"], group["weight_decay"]) == (0.05, (0.5, 0.9), 0.2)
    assert "weight_decay of parameter group 0 was 0 at the start" in capfd.readouterr().err


def test_a_schedule_that_would_start_again_is_pointed_out(wrap, capfd):
    for _ in range(2):
        model = Net(0)
        with wrap(model) as optimizer:
            SCHEDULES["warm-up"](optimizer)
            step(model, optimizer)
        assert ("schedule starts again" in capfd.readouterr().err) == optimizer.job.resumed


def test_a_layer_may_be_frozen_in_one_run_and_trained_in_the_next(wrap):
    def train(job, stops):
        for until in stops:
            model = Net(0)
            model.inner.requires_grad_(until > 3 and len(stops) > 1)
            with wrap(model, job=job, chunk_bytes=CHUNK_BYTES) as optimizer:
                while optimizer.job.step < until:
                    model.inner.requires_grad_(optimizer.job.step >= 3)
                    step(model, optimizer)
        return optimizer.job.digest()

    assert train("split", [3, 6]) == train("whole", [6])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_export_loads_into_a_plain_model_and_starts_another_job(host, wrap, tmp_path, dtype):
    model = Net(0)
    with wrap(model, job="first") as optimizer:
        step(model, optimizer, 3)
    tool("export", tmp_path, "--job", "first", "--out", tmp_path / "first.safetensors")
    plain = Net(1)
    plain.load_state_dict(load_file(tmp_path / "first.safetensors"), strict=True)
    torch.testing.assert_close(plain.state_dict(), model.state_dict(), rtol=0, atol=0)

    folders = [tmp_path / "imported" / f"server-{shard}" for shard in range(3)]
    tool(
        "import",
        folders[0].parent,
        "--job",
        "second",
        "--shards",
        3,
        "--from",
        tmp_path / "first.safetensors",
    )
    servers = [host.server(folder=folder).address for folder in folders]
    with pytest.raises(shardstep.MismatchError, match="present in the imported weights"):
        wrong = nn.Linear(2, 2)
        shardstep.DistributedOptimizer(
            wrong, optim.SGD(wrong.parameters()), servers=servers, job="second"
        )
    fresh = Net(7).to(dtype)
    with shardstep.DistributedOptimizer(
        fresh, optim.SGD(fresh.parameters()), servers=servers, job="second", chunk_bytes=CHUNK_BYTES
    ) as optimizer:
        assert (optimizer.job.step, optimizer.job.resumed, fresh.positives) == (0, False, 7)
    torch.testing.assert_close(fresh.state_dict(), plain.to(dtype).state_dict(), rtol=0, atol=0)
