"""shardstep jobs move."""

import os
import random
import shutil
import time

import pytest

from tests.processes import BIN, tool, wait_until
from tests.replicas.cluster import Cluster

CUTS = int(os.environ.get("SHARDSTEP_CUT_MOVES", "2"))


@pytest.fixture
def cluster(host, tmp_path):
    return Cluster(host, tmp_path, size=5)


def shards_on(cluster, place):
    return {shards for _, _, shards in cluster.parts(place)}


@pytest.mark.parametrize(
    ("kind", "replicas"),
    [
        ("fixed", 1),
        ("overlapped", 1),
        ("quantised", 1),
        ("tables", 1),
        ("on-workers-summed", 1),
        ("elastic-tables", 1),
        ("clipped", 2),
        ("on-workers", 2),
        ("elastic", 2),
    ],
)
def test_a_running_job_goes_from_2_servers_to_4_to_3(cluster, undisturbed, kind, replicas):
    cluster.launch(kind, places=[0, 1], replicas=replicas)
    cluster.wait_for_progress(5)
    assert "its workers have followed it" in cluster.move([0, 1], [0, 1, 2, 3])
    cluster.wait_for_progress()
    assert [shards_on(cluster, place) for place in range(5)] == [{4}, {4}, {4}, {4}, set()]
    assert "its workers have followed it" in cluster.move([0, 1, 2, 3], [4, 3, 1])
    assert [shards_on(cluster, place) for place in range(5)] == [set(), {3}, set(), {3}, {3}]
    for place in (0, 2):
        cluster.servers[place].kill()
    cluster.wait_for_progress()
    steps, outcome = cluster.finish()
    assert outcome == undisturbed(kind, steps, servers=2)


@pytest.mark.parametrize("kind", ["async", "local"])
def test_other_open_jobs_follow_too(cluster, kind):
    cluster.launch(kind, places=[0, 1], replicas=1)
    cluster.wait_for_progress(10)
    reached = cluster.step()
    assert "its workers have followed it" in cluster.move([0, 1], [2, 3, 4])
    assert int(cluster.servers[2].expect(r"resumed at step (\d+)")[1]) >= reached - 4
    cluster.wait_for_progress()
    cluster.finish()


def test_newcomers_join_with_either_list(cluster, undisturbed):
    """By themselves they would cut the model into other chunks than the job has."""
    settings = {"replicas": 1, "chunk_bytes": None}
    cluster.workers = [cluster.start("elastic", 0, 3, [0], **settings)]
    cluster.wait_for_progress(5)
    cluster.move([0], [1, 2, 3])
    cluster.workers.append(cluster.start("elastic", 1, 3, [1, 2, 3], **settings))
    cluster.workers.append(cluster.start("elastic", 2, 3, [0], **settings))
    for worker in cluster.workers:
        worker.expect("began")
    steps, outcome = cluster.finish()
    assert outcome == undisturbed("elastic", steps)


def test_an_idle_job_takes_its_checkpoints_along_and_leaves_its_address(cluster, undisturbed):
    cluster.launch("tables", places=[0, 1], last=6, replicas=1, checkpoint_every=2)
    cluster.result()
    assert "at step 6" in cluster.move([0, 1], [1, 2, 3], "--replicas", 2)
    for pair in ((1, 2), (2, 3), (1, 3)):
        folders = [cluster.servers[place].folder for place in pair]
        assert tool("verify", *folders).count("ok (3 shards") == 3
    cluster.move([1, 2, 3], [3, 2, 1], "--replicas", 1, "--keep", 1)
    assert len({serial for serial, _, _ in cluster.parts(1)}) == 1
    workers = cluster.launch("tables", places=[0, 1], last=9, replicas=1)
    assert cluster.result() == undisturbed("tables", 9)
    assert f"has moved to {cluster.addresses([3, 2, 1])}" in workers[0].output


def test_a_dead_server_is_replaced_under_a_running_job(cluster, undisturbed):
    cluster.launch("fixed", places=[0, 1, 2])
    cluster.wait_until_whole()
    cluster.servers[0].kill()
    cluster.wait_until_whole(without=[0])
    cluster.move([0, 1, 2], [3, 1, 2])
    cluster.revive(0)  # It knows nothing of the move, and must not draw the job back.
    cluster.wait_until_whole()
    cluster.destroy(1)
    cluster.wait_until_whole(without=[1])
    steps, outcome = cluster.finish()
    assert outcome == undisturbed("fixed", steps)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_move_onto_a_bad_disk_leaves_the_job_running_where_it_was(cluster, undisturbed, replicas):
    cluster.launch("fixed", places=[0, 1], replicas=replicas)
    cluster.wait_for_progress(5)
    (folder,) = cluster.servers[0].folder.glob("jobs/*")
    (partial,) = {path.name.partition(".")[0] for path in folder.glob("*step-0.of-2.done")}
    trap = cluster.servers[3].folder / "jobs" / folder.name / f"{partial}.shard-2-of-3.sst.partial"
    trap.mkdir(parents=True)
    assert "The job stays where it was" in cluster.move([0, 1], [1, 2, 3], code=65)
    cluster.wait_for_progress()
    steps, outcome = cluster.finish()
    assert outcome == undisturbed("fixed", steps)
    assert shards_on(cluster, 0) == {2}


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_command_that_is_killed_leaves_the_job_on_one_side(cluster, undisturbed, replicas):
    chance = random.Random(replicas)
    here, there = [0, 1, 2], [2, 3, 4, 1]
    cluster.launch("fixed", places=here, replicas=replicas)
    for _ in range(CUTS):
        cluster.wait_for_progress(5)
        pauses = len(cluster.logged("it is being moved"))
        command = cluster.host.start(BIN / "shardstep", *cluster.move_command(here, there))
        wait_until(lambda n=pauses: len(cluster.logged("it is being moved")) > n, "the pause")
        time.sleep(chance.uniform(0, 0.15))
        command.kill()
        cluster.wait_for_progress(5)
        again = cluster.host.start(BIN / "shardstep", *cluster.move_command(here, there))
        print(again.succeeds(), end="")
        here, there = there, here
    steps, outcome = cluster.finish()
    assert outcome == undisturbed("fixed", steps)


def test_a_repeated_command_removes_nothing_that_is_the_only_or_the_newer_copy(cluster, tmp_path):
    cluster.launch("fixed", places=[0], last=2, replicas=1)
    cluster.result()
    jobs = cluster.servers[0].folder / "jobs"
    before = shutil.copytree(jobs, tmp_path / "before")
    cluster.move([0], [1])
    cluster.launch("fixed", places=[1], last=4, replicas=1)
    cluster.result()
    trained = cluster.parts(1)

    # As if it had been killed before the old server heard of it.
    cluster.destroy(0)
    shutil.copytree(before, jobs)
    cluster.revive(0)
    assert "has been moved before" in cluster.move([0], [1])
    assert (cluster.parts(0), cluster.parts(1)) == (set(), trained)

    # As if it had been killed before it removed the old parts, and the new were then lost.
    shutil.copytree(before, jobs, dirs_exist_ok=True)
    cluster.destroy(1)
    cluster.revive(1)
    assert "Nothing was removed" in cluster.move([0], [1], code=65)
    assert cluster.parts(0)


def test_a_move_that_cannot_be_is_refused(cluster):
    assert "there is no job" in cluster.move([0, 1], [2], code=65)
    cluster.launch("fixed", places=[0, 1], last=2)
    cluster.result()
    assert "--to needs as many servers" in cluster.move([0, 1], [2], code=64)
    assert "so give that list as --servers" in cluster.move([1, 0], [2, 3], code=64)
    cluster.launch("fixed", places=[2, 3], last=2, replicas=1)
    cluster.result()
    assert 'has another job "job"' in cluster.move([0, 1], [1, 2], code=65)
    assert "do not have all of its newest checkpoint" in cluster.move([2], [4], code=65)
    cluster.servers[3].kill()
    assert "no server at" in cluster.move([2, 3], [4], code=69)
