"""Workers that come, go and die, and jobs that stop and resume."""

import re
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import shardstep
from tests.hogwild.tally import Tally, rank_1_after_rank_0
from tests.processes import BIN, tool, wait_until


def come_and_go(settings):
    if dist.get_rank() == 0:
        early = Tally(**settings)
        with early.optimizer:
            early.push()
            dist.barrier()
            dist.barrier()
        assert early.dense.unique().tolist() == [2]
        return dist.barrier()
    dist.barrier()
    late = Tally(**settings)
    with late.optimizer:
        assert (late.job.step, late.job.resumed, late.counts()) == (1, False, [[1]] * 3)
        late.push()
        dist.barrier()
        dist.barrier()
        late.push()
        return late.job.step, late.counts()


def test_a_late_worker_gets_the_weights_and_an_early_one_leaves_alone(pair, settings):
    assert pair.run(come_and_go, settings)[1] == (3, [[3]] * 3)


@pytest.mark.parametrize("bound", [None, 0])
def test_a_worker_that_raises_stops_nobody(settings, bound):
    settings |= {"max_staleness": bound, "timeout": 2}
    failing = Tally(**settings)
    with pytest.raises(KeyError), failing.optimizer:
        failing.push()
        raise KeyError
    other = Tally(**settings)
    with other.optimizer:
        other.push()
        assert (other.job.step, other.counts()) == (2, [[2]] * 3)


def push_and_join(settings):
    worker = Tally(**settings)
    with worker.optimizer:
        dist.barrier()
        for _ in range(4 * dist.get_rank()):
            worker.push()
        worker.job.join()
        return worker.job.step, worker.counts(), worker.job.digest()


def test_join_gives_every_worker_the_same_weights(rank_groups, settings):
    results = rank_groups[3].run(push_and_join, settings)
    assert results == [(12, [[12]] * 3, results[0][2])] * 3


def running_means(settings):
    model = nn.BatchNorm1d(1, momentum=1)
    with shardstep.DistributedOptimizer(model, optim.SGD(model.parameters()), **settings) as o:
        dist.barrier()
        with rank_1_after_rank_0() as rank:
            model(torch.full((2, 1), 3.0 + rank)).sum().backward()
            o.step()
        dist.barrier()
        before = model.running_mean.item()
    return before, model.running_mean.item()


def test_buffers_stay_a_workers_own_until_it_closes(pair, settings):
    assert pair.run(running_means, settings) == [(3, 4), (4, 4)]


def test_the_trainer_finishes_although_a_worker_is_killed(host, images, settings):
    command = (BIN / "shardstep-worker", "--model", "mlp", "--data", images, "--mode", "async")
    flags = ("--steps", 600, "--batch-size", 8, "--log-every", 1)
    job = {"SHARDSTEP_SERVERS": settings["servers"], "SHARDSTEP_JOB": settings["job"]}
    victim = host.start(*command, *flags, **job)
    victim.expect(r"step +5\b")
    victim.signal(signal.SIGSTOP)
    survivor = host.start(*command, *flags, **job)
    survivor.expect("enters the running job at step")
    victim.kill()
    output = survivor.succeeds()
    joined_at = int(re.search(r"enters the running job at step (\d+)", output)[1])
    pushes = int(re.search(r"staleness: mean .* over (\d+) pushes", output)[1])
    assert 5 <= joined_at < 600
    assert 599 <= joined_at + pushes <= 600  # The victim's last step may have been on its way.


def test_a_job_resumes_with_its_optimizer_state_and_schedule(settings):
    def run(job, until):
        torch.manual_seed(0)
        model = nn.Linear(100, 100)
        stock = optim.Adam(model.parameters(), lr=0.01)
        with shardstep.DistributedOptimizer(
            model, stock, name=job, resume="allow", **settings
        ) as optimizer:
            scheduler = optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
            optimizer.job.register_state("scheduler", scheduler)
            while optimizer.job.step < until:
                torch.manual_seed(optimizer.job.step)
                optimizer.zero_grad()
                model(torch.randn(4, 100)).square().mean().backward()
                optimizer.step()
                scheduler.step()
        return optimizer.job.resumed, optimizer.job.digest()

    _, whole = run("whole", 10)
    run("split", 5)
    assert run("split", 10) == (True, whole)


def test_a_worker_outlives_a_server_and_goes_on_from_the_checkpoint(host, settings):
    servers = [host.server(), host.server()]
    worker = Tally(**settings | {"servers": [server.address for server in servers]})
    with worker.optimizer:
        for step in range(5):
            worker.push()
            if step == 2:
                worker.job.checkpoint()
        servers[1].kill()
        host.server(listen=servers[1].address, folder=servers[1].folder)
        worker.push()
        assert (worker.job.skipped, worker.job.step, worker.counts()) == (True, 3, [[3]] * 3)
        worker.push()
        assert (worker.job.skipped, worker.job.step, worker.counts()) == (False, 4, [[4]] * 3)


def push_many(settings):
    worker = Tally(**settings)
    with worker.optimizer:
        dist.barrier()
        for _ in range(15):
            worker.push()


def test_periodic_checkpoints_are_whole_while_workers_push(rank_groups, host, settings, tmp_path):
    servers = [host.server(), host.server()]
    settings |= {"servers": [server.address for server in servers]}
    rank_groups[3].run(push_many, settings | {"checkpoint_every": 10, "checkpoint_keep": 10})
    servers[0].expect(r"staleness so far: mean .* over 45 pushes")
    wait_until(lambda: list(tmp_path.glob("*/jobs/*/*-step-45.*.done")), "the last checkpoint")
    tool("verify", tmp_path)
    steps = {int(re.search(r"step-(\d+)", p.name)[1]) for p in tmp_path.glob("*/jobs/*/*.done")}
    assert steps - {0, 45}
    for step in steps:
        shown = tool("show", tmp_path, "--step", step, "--json")
        counts = [tensor for tensor in shown["tensors"] if tensor["name"] != "marks"]
        assert len(counts) == 3
        assert all(step <= count["min"] <= count["max"] <= 45 for count in counts if step > 0)
