"""Each server in turn is killed at a random moment, and its folder deleted. The long form is:

SHARDSTEP_LOST_SERVERS=30 .venv/bin/python -m pytest -s tests/replicas/test_lost_servers.py
"""

import collections
import os
import random
import re
import time

import pytest

from tests.elastic.cluster import begun
from tests.processes import tool
from tests.replicas.script import KINDS

LOSSES = int(os.environ.get("SHARDSTEP_LOST_SERVERS", "3"))
SEED = int(os.environ.get("SHARDSTEP_FAULT_SEED", "0"))
EXACT = [kind for kind, settings in KINDS.items() if "mode" not in settings]
RESUMED = r"resumed at step (\d+)( from memory)?"


def lose_each_in_turn(cluster, kind):
    """Returns, for each loss, the step that some worker had begun before it."""
    chance = random.Random(f"{SEED} {kind}")
    reached = []
    cluster.wait_until_whole()
    for turn in range(LOSSES):
        place = turn % len(cluster.servers)
        time.sleep(chance.uniform(0, 0.02))
        reached.append(cluster.step())
        cluster.destroy(place)
        cluster.wait_until_whole(without=[place])
        cluster.revive(place)
        cluster.wait_until_whole()
    return reached


@pytest.mark.parametrize("kind", EXACT)
def test_the_bits_are_those_of_an_undisturbed_run(cluster, undisturbed, kind):
    workers = cluster.launch(kind)
    lose_each_in_turn(cluster, kind)
    steps, outcome = cluster.finish()
    assert outcome == undisturbed(kind, steps, servers=3)

    resumptions = cluster.logged(RESUMED)
    assert len(resumptions) >= 2 * LOSSES
    assert all(from_memory for _, from_memory in resumptions)
    # A fixed job's script repeats nothing. An elastic one's repeats slots, of one step each time.
    counts = collections.Counter(place for worker in workers for place in begun(worker))
    repeated = {step for (step, _), count in counts.items() if count > 1} - {steps - 3, steps - 2}
    resumed_at = {int(step) for step, _ in resumptions}
    assert repeated <= (resumed_at if "slots" in KINDS[kind] else set())
    print(f"{kind}: {LOSSES} servers lost in {steps} steps, of which {len(repeated)} were repeated")
    assert "ok (3 shards" in tool("verify", cluster.folder, "--job", "job")


def test_local_steps_lose_no_round(cluster):
    cluster.launch("local")
    reached = lose_each_in_turn(cluster, "local")
    cluster.finish()
    resumptions = cluster.logged(RESUMED)
    assert all(from_memory for _, from_memory in resumptions)
    assert max(int(step) for step, _ in resumptions) >= reached[-1] - KINDS["local"]["local_steps"]


def test_an_asynchronous_job_goes_on_from_the_mirrored_checkpoint(cluster):
    cluster.launch("async")
    cluster.wait_until_whole()
    for place in range(3):
        cluster.wait_for_progress(12)
        durable = max(map(int, cluster.logged(r"checkpoint of step (\d+) is durable")))
        cluster.destroy(place)
        cluster.wait_until_whole(without=[place])
        latest = cluster.servers[1 if place == 0 else 0].output
        assert int(re.findall(RESUMED, latest)[-1][0]) >= durable > 0
        cluster.revive(place)
        cluster.wait_until_whole()
    cluster.finish()


@pytest.mark.parametrize("kind", ["tables", "elastic"])
def test_a_server_may_stay_away_for_good(cluster, undisturbed, kind):
    cluster.launch(kind)
    cluster.wait_until_whole()
    cluster.destroy(0)
    cluster.wait_until_whole(without=[0])
    steps, outcome = cluster.finish()
    assert outcome == undisturbed(kind, steps)

    for place in (1, 2):  # Each now has all of the newest checkpoint.
        newest = max(serial for serial, _, _ in cluster.parts(place))
        assert {(newest, shard, 3) for shard in range(3)} <= cluster.parts(place)
    cluster.launch(kind, last=steps + 5)
    assert cluster.result() == undisturbed(kind, steps + 5)
