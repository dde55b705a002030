"""A fixed job outlives a server in any call, and not only in step()."""

import itertools
import time

import pytest
import torch

import shardstep
from tests.elastic.forks import Forked
from tests.processes import Host
from tests.replicas.cluster import Cluster
from tests.replicas.script import Script


def call_everything(kind, folder, rounds, **settings):
    """Goes through every call again and again: so many `rounds`, or until there is a file."""
    script = Script(kind, **settings)
    job, optimizer = script.job, script.optimizer
    for turn in itertools.count():
        if rounds is None and shardstep.rank() == 0 and (folder / "stop").exists():
            (folder / "stop").write_text(str(turn + 1))
            (folder / "stop").rename(folder / "last")
        if rounds is None and (folder / "last").exists():
            rounds = int((folder / "last").read_text())
        if turn == rounds:
            break
        # The ranks have uneven inputs, and take turns at having more.
        for step, slot in script.steps(job.step + 1 + (turn + shardstep.rank()) % 2):
            script.compute(step, slot)
        job.join()
        script.tally.count = job.step
        optimizer.param_groups[0]["lr"] = 0.003
        optimizer.load_state_dict(optimizer.state_dict())
        with torch.no_grad():
            script.model.layers[0].weight.mul_(0.99)
        job.push_weights()
        if turn % 2 == shardstep.rank():
            job.checkpoint()
    optimizer.close()
    print("result:", job.digest())


def launch(cluster, kind, rounds, replicas, **variables):
    variables |= {"SHARDSTEP_SERVERS": cluster.addresses(), "SHARDSTEP_JOB": "job", "WORLD_SIZE": 2}
    cluster.workers = [
        Forked(
            cluster.host,
            call_everything,
            kind,
            cluster.folder,
            rounds,
            replicas=replicas,
            variables=variables | {"RANK": rank},
        )
        for rank in range(2)
    ]


@pytest.mark.parametrize(
    ("kind", "variables"),
    [
        ("clipped", {}),
        ("overlapped", {"SHARDSTEP_TEST_DEVICE": 1}),
        ("quantised", {}),
        ("on-workers", {}),
        ("on-workers-summed", {}),
    ],
)
def test_join_state_weights_and_checkpoints(cluster, tmp_path_factory, kind, variables):
    launch(cluster, kind, None, 2, **variables)
    for turn in range(6):
        cluster.wait_until_whole()
        time.sleep(turn * 0.007)
        cluster.destroy(turn % 3)
        cluster.wait_until_whole(without=[turn % 3])
        cluster.revive(turn % 3)
    rounds, outcome = cluster.finish()

    folder = tmp_path_factory.mktemp("calm")
    with Host(folder) as host:
        calm = Cluster(host, folder)
        launch(calm, kind, rounds, 1, **variables)
        assert calm.result() == outcome
