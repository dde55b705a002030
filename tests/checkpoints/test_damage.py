"""Damaged files, wrong folders and full disks are named, and never give wrong weights."""

import os
import random
import re
import resource
import shutil
import time

import pytest
import torch
from torch import nn, optim

import shardstep
from tests.checkpoints.files import contents, flip_a_bit, marked_steps, part, raise_the_format
from tests.processes import tool

BAD_DATA, MISMATCH = 65, 78
KILLS = int(os.environ.get("SHARDSTEP_KILLS", "6"))


def cut(path):
    os.truncate(path, path.stat().st_size - 100)


@pytest.mark.parametrize(("harm", "shard"), [(flip_a_bit, 0), (cut, 1), (os.remove, 1)])
def test_a_damaged_checkpoint_gives_way_to_an_older_one(trainer, undisturbed, two, harm, shard):
    trainer.train(two, 30, "--checkpoint-every", 10)
    harm(part(two[shard], 30))
    output = trainer.train(two, 50)
    assert f"step 30 is damaged in shard {shard}, on server {two[shard].address}" in output
    assert "Falling back to step 20" in output
    assert trainer.digest(output) == undisturbed(50)
    assert marked_steps(*two) == [10, 20, 50]


def test_a_job_with_no_good_checkpoint_is_not_started_afresh(trainer, two):
    trainer.train(two, 3, "--checkpoint-keep", 1)
    flip_a_bit(part(two[1], 3))
    before = contents(*two)
    trainer.refused(two, BAD_DATA, "step 3 is damaged in shard 1", "no older one")
    assert contents(*two) == before


@pytest.mark.parametrize("shard", [0, 1])
def test_a_newer_format_is_refused_and_no_older_checkpoint_replaces_it(trainer, two, shard):
    trainer.train(two, 4, "--checkpoint-every", 2)
    newest = part(two[shard], 4)
    raise_the_format(newest)
    before = contents(*two)
    trainer.refused(two, MISMATCH, newest.name, "format 9", two[shard].address)
    assert "Falling back" not in two[0].output
    assert contents(*two) == before
    assert marked_steps(*two) == [0, 2, 4]


def test_folders_that_do_not_belong_together_are_refused(host, trainer, two):
    others = [host.server(), host.server()]
    empty = host.server()
    for servers in (two, others):
        trainer.train(servers, 3)
    before = contents(*two, *others)
    trainer.refused([two[0], empty], BAD_DATA, "shard 1 of 2 is missing", empty.address)
    trainer.refused([empty, two[1]], BAD_DATA, "shard 0 of 2 is missing", empty.address)
    trainer.refused(two[::-1], BAD_DATA, f"{two[1].address} holds shard 1", "order")
    trainer.refused([two[0], others[1]], BAD_DATA, "two different jobs", others[1].address)
    trainer.refused(two[:1], MISMATCH, "in 2 shards, and the server list has 1", "reshard")
    assert contents(*two, *others, empty) == before


def test_a_backup_of_the_folders_resumes_on_new_servers(host, trainer, undisturbed, two, tmp_path):
    trainer.train(two, 20)
    for shard, server in enumerate(two):
        shutil.copytree(server.folder / "jobs", tmp_path / f"new-{shard}" / "jobs")
    restored = [host.server(folder=tmp_path / f"new-{shard}") for shard in range(2)]
    output = trainer.train(restored, 50, "--resume", "must")
    assert trainer.digest(output) == undisturbed(50)


def limit_file_size(server, size):
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_training_outlasts_a_disk_without_room(two, tmp_path, capfd):
    model = nn.Linear(300, 300)
    settings = {"servers": [server.address for server in two], "checkpoint_every": 2}
    optimizer = shardstep.DistributedOptimizer(model, optim.Adam(model.parameters()), **settings)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.ones(300)).sum().backward()
            optimizer.step()

    train(3)
    optimizer.job.checkpoint()
    before = contents(*two)
    limit_file_size(two[1], 10_000)
    train(6)
    with pytest.raises(shardstep.DataError, match=f"step 9 failed on server {two[1].address}"):
        optimizer.job.checkpoint()
    assert "Training goes on" in capfd.readouterr().err
    assert contents(*two) == before

    limit_file_size(two[1], resource.RLIM_INFINITY)
    train(1)
    optimizer.job.checkpoint()
    assert marked_steps(*two) == [2, 3, 10]
    assert "checkpoints work again" in capfd.readouterr().err

    limit_file_size(two[0], 10_000)
    train(1)
    with pytest.raises(shardstep.DataError, match="keep the last step in memory"):
        optimizer.close()
    limit_file_size(two[0], resource.RLIM_INFINITY)
    two[0].expect("checkpoint of step 11 is durable")
    tool("verify", tmp_path)


def test_servers_killed_while_saving_keep_what_they_reported(host, trainer, undisturbed, tmp_path):
    """Every step is saved, so a server is nearly always writing, marking or pruning."""
    chance = random.Random(int(os.environ.get("SHARDSTEP_SEED", "5")))
    servers = [host.server() for _ in range(3)]
    durable = interrupted = 0
    for _ in range(KILLS):
        workers = trainer.start(servers, 10**9, "--checkpoint-every", 1, "--checkpoint-keep", 2)
        servers[0].expect(rf"(?s)step {durable + 2} is durable")
        time.sleep(chance.uniform(0, 0.02))
        victims = chance.sample(range(3), chance.randint(1, 3))
        for victim in victims:
            servers[victim].kill()
        interrupted += any(len(list(each.folder.glob("jobs/*/*"))) != 4 for each in servers)
        for worker in workers:
            worker.fails(75)
        resumed = re.search(r"checkpoint of step (\d+)\.", workers[0].output)
        assert (int(resumed[1]) if resumed else 0) >= durable
        assert "damaged" not in workers[0].output
        if 0 in victims:
            servers[0].wait()
        durable = int(re.findall(r"step (\d+) is durable", servers[0].output)[-1])
        for victim in victims:
            servers[victim] = host.server(folder=servers[victim].folder)
        tool("verify", tmp_path)
        durable = max(durable, *marked_steps(*servers))
    print(f"{interrupted} of {KILLS} kills left a checkpoint half written, marked or pruned")
    output = trainer.train(servers, durable + 10, "--resume", "must")
    assert trainer.digest(output) == undisturbed(durable + 10)
