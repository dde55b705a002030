"""Split models against the same ones whole: in one process, and under DDP."""

import contextlib
import re
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardstep
from tests.processes import tool
from tests.remote.models import (
    Recurrent,
    checksum,
    decay,
    host_parts,
    local_part,
    loss_of,
    sandwich,
    stock,
)

assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-5)


def exported(place, folder):
    path = folder / "exported.safetensors"
    path.unlink(missing_ok=True)
    tool("export", folder, "--job", place.settings["job"], "--out", path)
    return safetensors.torch.load_file(path)


@pytest.fixture
def saving(host, place):
    """A place whose two servers keep their folders in the test's."""
    place.settings["servers"] = host.cluster(2)
    return place


def test_a_thousand_remote_parameters_in_two_hosts_train_as_in_one_process(saving, tmp_path):
    names = Recurrent.PARTS
    hosts = [saving.start(host_parts, *some) for some in (names[:3], names[3:])]
    whole, split = Recurrent(local_part), Recurrent(saving.module)
    plain = stock(whole.parameters())
    with saving.optimizer(split, stock(split.parameters())) as optimizer:
        for step in range(20):
            for model, each in ((whole, plain), (split, optimizer)):
                each.zero_grad()
                loss_of(model, step).backward()
                each.step()
    gradients = {
        f"parts.{i}.{name}": gradient
        for i, part in enumerate(split.parts)
        for name, gradient in part.gradients().items()
    }
    assert len(gradients) == 1000
    assert all(gradient.any() for gradient in gradients.values())
    assert_close(gradients, {n: p.grad for n, p in whole.named_parameters() if n in gradients})
    weights = exported(saving, tmp_path)
    assert_close(weights, dict(whole.state_dict()))

    for part in split.parts:
        part.close()
    said = "".join(host.succeeds() for host in hosts)
    whole.load_state_dict(weights)
    for name, part in zip(names, whole.parts, strict=True):
        assert f"{name} holds {checksum(part.state_dict())}" in said


def train_whole_and_split(settings, make, kind, steps_of_rank):
    """With all that the decision covers: clipping, a scaler's overflow, and a rank that joins."""
    rank = shardstep.rank()
    is_even = len(set(steps_of_rank)) == 1
    whole = make(local_part)
    ddp, plain = DistributedDataParallel(whole), stock(whole.parameters(), kind)
    split = make(partial(shardstep.RemoteModule, **settings))
    ours = shardstep.DistributedOptimizer(split, stock(split.parameters(), kind), **settings)

    def clip(optimizer):
        if optimizer is ours:
            ours.clip_grad_norm_(0.5)
        else:
            nn.utils.clip_grad_norm_(whole.parameters(), 0.5)

    def train(model, optimizer, scaler):
        scheduler = decay(optimizer)
        for step in range(steps_of_rank[rank]):
            model.zero_grad()
            for extra in (0, 500) if is_even else (0,):
                blow = float("inf") if is_even and (step, rank) == (4, 1) else 1
                scaler.scale(loss_of(model, step + extra, rank) * blow).backward()
            scaler.unscale_(optimizer)
            clip(optimizer)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()

    with contextlib.nullcontext() if is_even else ddp.join():
        train(ddp, plain, torch.amp.GradScaler("cpu", enabled=is_even))
    train(split, ours, shardstep.GradScaler("cpu", enabled=is_even))
    ours.close()
    for module in split.modules():
        if isinstance(module, shardstep.RemoteModule):
            module.close()
    return dict(whole.state_dict())


@pytest.mark.parametrize(
    ("make", "names", "kind", "steps_of_rank"),
    [
        (Recurrent, Recurrent.PARTS, "Adam", (6, 6)),
        (sandwich, ["middle"], "SGD", (20, 20)),
        (sandwich, ["middle"], "SGD", (5, 9)),
    ],
    ids=["recurrent", "buffers", "join"],
)
def test_two_callers_match_ddp(saving, pair, tmp_path, make, names, kind, steps_of_rank):
    host = saving.start(host_parts, *names, kind=kind, scheduled=True)
    results = pair.run(train_whole_and_split, saving.settings, make, kind, steps_of_rank)
    host.succeeds()
    ours, theirs = exported(saving, tmp_path), results[steps_of_rank.index(max(steps_of_rank))]
    if len(set(steps_of_rank)) > 1:  # Under DDP's join, buffers follow the highest rank.
        theirs |= {name: value for name, value in ours.items() if "running" in name}
    assert_close(ours, theirs)


def train_until(steps):
    model = sandwich(shardstep.RemoteModule)
    with shardstep.DistributedOptimizer(model, stock(model.parameters())) as optimizer:
        for step in range(optimizer.job.step, steps):
            optimizer.zero_grad()
            loss_of(model, step, shardstep.rank()).backward()
            optimizer.step()
            print("step", step)


def test_a_run_that_is_stopped_or_killed_resumes_with_the_same_bits(saving, tmp_path):
    def launch(steps, **variables):
        host = saving.start(host_parts, "middle", scheduled=True, variables=variables)
        variables |= {"WORLD_SIZE": 2}
        callers = [
            saving.start(train_until, steps, variables=variables | {"RANK": rank})
            for rank in range(2)
        ]
        return [host, *callers]

    def run(steps, **variables):
        said = "".join(process.succeeds() for process in launch(steps, **variables))
        return said, re.search(r"middle holds \d+", said)[0], checksum(exported(saving, tmp_path))

    saving.settings["job"] = "interrupted"
    run(7)
    host, *callers = launch(10**6, SHARDSTEP_CHUNK_BYTES=16384, SHARDSTEP_SHARED_MEMORY=0)
    callers[0].expect("resumes from the checkpoint of step 7(.|\n)*step 12\n")
    host.kill()
    for caller in callers:
        caller.fails(75, 'the host of "middle" disconnected')
    steps = int(re.findall(r"^step (\d+)", callers[0].output, re.MULTILINE)[-1]) + 5
    said, *interrupted = run(steps, SHARDSTEP_TEST_DEVICE=1)
    assert "resumes from the checkpoint" in said

    saving.settings["job"] = "straight"
    assert list(run(steps)[1:]) == interrupted


def test_a_model_that_is_all_remote_starts_from_an_import_and_trains_in_a_second_job(
    host, place, tmp_path
):
    whole = local_part("middle")
    with torch.no_grad():
        whole[0].weight.mul_(2)
    safetensors.torch.save_file(whole.state_dict(), tmp_path / "start")
    job = ("--job", place.settings["job"])
    tool("import", tmp_path, *job, "--from", tmp_path / "start", "--shards", 2)
    place.settings["servers"] = host.cluster(2)
    place.start(host_parts, "middle", kind="SGD", scheduled=True)
    remote, x = place.module("middle"), torch.randn(4, 8)
    for job, rate in ((place.settings["job"], 0.01), (f"{place.settings['job']}-2", 0.005)):
        plain = stock(whole.parameters(), "SGD")
        plain.param_groups[0]["lr"] = rate
        with place.optimizer(remote, job=job) as optimizer:
            for model, each in [(whole, plain), (remote, optimizer)] * 3:
                each.zero_grad()
                model(x).pow(3).mean().backward()
                each.step()
            assert optimizer.state_dict()["state"] == {}
        assert_close(remote(x), whole(x))


def test_a_module_that_is_in_the_model_twice_has_both_names(saving, tmp_path):
    saving.start(host_parts, "middle")
    saving.optimizer(nn.Sequential(saving.module("middle"), saving.module("middle"))).close()
    whole = nn.Sequential(*[local_part("middle")] * 2)
    assert_close(exported(saving, tmp_path), dict(whole.state_dict()))
