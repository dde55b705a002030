"""Folders and commands that would lose checkpoints, and state that a stop must not lose."""

import shutil
import signal

import torch
from torch import nn, optim

import shardstep
from tests.checkpoints.files import contents, marked_steps
from tests.elastic.forks import Forked
from tests.processes import tool

BAD_DATA, UNAVAILABLE, RUN_AGAIN = 65, 69, 75


def test_a_running_job_is_not_deleted_through_a_list_in_another_order(trainer, two):
    worker, _ = trainer.start(two, 10**9)
    worker.expect("step 3/")
    two[0].expect("checkpoint of step 0 is durable")
    before = contents(*two).keys()
    for servers in (two[::-1], two[1:]):
        addresses = ",".join(server.address for server in servers)
        command = ("jobs", "delete", "--servers", addresses, "job")
        assert "is running" in tool(*command, program="shardstep", code=UNAVAILABLE)
    assert contents(*two).keys() >= before
    worker.expect(f"step {worker.output.count('loss') + 20}/")


def test_parts_that_have_lost_their_marks_are_not_trained_over(trainer, two):
    trainer.train(two, 3)
    for server in two:
        for mark in server.folder.glob("jobs/*/*.done"):
            mark.unlink()
    before = contents(*two)
    trainer.refused(two, BAD_DATA, "has a part of step 3", ".done files")
    assert contents(*two) == before


def test_a_folder_that_is_older_than_the_others_is_refused(host, trainer, two, tmp_path):
    trainer.train(two, 3)
    for shard, server in enumerate(two):
        shutil.copytree(server.folder / "jobs", tmp_path / f"stale-{shard}" / "jobs")
    trainer.train(two, 6)
    for shard in range(2):
        servers = list(two)
        stale = servers[shard] = host.server(folder=tmp_path / f"stale-{shard}")
        before = contents(*servers)
        trainer.refused(servers, BAD_DATA, f"{stale.address} is older than the others", "step 6")
        assert contents(*servers) == before


def test_the_folder_of_another_job_at_another_step_is_refused(host, trainer, two):
    others = [host.server(), host.server()]
    trainer.train(two, 3)
    trainer.train(others, 4, "--checkpoint-every", 1)
    before = contents(*two, *others)
    for servers in ([two[0], others[1]], [others[0], two[1]]):
        trainer.refused(servers, BAD_DATA, "two different jobs", servers[1].address)
    assert contents(*two, *others) == before


class Counter:
    def __init__(self, ballast=0):
        self.state = {"count": 0, "ballast": bytes(ballast)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def wrap(servers, **settings):
    torch.manual_seed(0)
    model = nn.Linear(2, 2)
    stock = optim.SGD(model.parameters(), lr=0.1)
    return model, shardstep.DistributedOptimizer(model, stock, servers=servers, **settings)


def learn(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2)).square().sum().backward()
    optimizer.step()


def count_steps(servers):
    model, optimizer = wrap(servers)
    optimizer.job.register_state("counter", counter := Counter(ballast=3_000_000))
    while True:
        learn(model, optimizer)
        counter.state["count"] += 1
        print("counted", counter.state["count"])


def test_sigterm_saves_state_that_is_too_large_to_go_with_every_step(host, two):
    for shard in range(2):
        addresses = [server.address for server in two]
        saved = marked_steps(*two)[-1] if shard else 0
        worker = Forked(host, count_steps, addresses)
        worker.expect(f"counted {saved + 10}\n")
        two[shard].signal(signal.SIGTERM)
        two[shard].succeeds()
        worker.fails(RUN_AGAIN)
        two[shard] = host.server(folder=two[shard].folder)
        with wrap([server.address for server in two], resume="must")[1] as optimizer:
            optimizer.job.register_state("counter", counter := Counter())
            assert counter.state["count"] == optimizer.job.step >= saved + 10


def test_a_scheduler_placed_by_the_step_may_follow_other_state(servers):
    def train(job, steps):
        model, optimizer = wrap(servers, job=job, resume="allow")
        with optimizer:
            optimizer.job.register_state("counter", Counter())
            first = optimizer.job.step
            scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (1 + first + n))
            for _ in range(first, steps):
                learn(model, optimizer)
                scheduler.step()
        return optimizer.job.digest(), scheduler.get_last_lr()

    train("placed-split", 4)
    assert train("placed-split", 8) == train("placed-whole", 8)
