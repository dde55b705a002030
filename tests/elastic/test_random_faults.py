"""Kills and pauses at random moments leave the bits of the undisturbed run.

The counts are of faults that were seen to strike in the middle of a step. The long form is:

    SHARDSTEP_WORKER_KILLS=200 SHARDSTEP_SERVER_KILLS=30 SHARDSTEP_PAUSES=4 \\
        .venv/bin/python -m pytest -s tests/elastic/test_random_faults.py
"""

import os
import random
import signal
import time

import pytest

from tests.elastic.script import SLOTS, VARIANTS
from tests.processes import wait_until

WORKER_KILLS = int(os.environ.get("SHARDSTEP_WORKER_KILLS", "6"))
SERVER_KILLS = int(os.environ.get("SHARDSTEP_SERVER_KILLS", "3"))
PAUSES = int(os.environ.get("SHARDSTEP_PAUSES", "1"))
SEED = int(os.environ.get("SHARDSTEP_FAULT_SEED", "0"))
REPEATED = r"slot \d+ of step \d+ will be repeated"
RESUMED = r"resumed at step (\d+)"


class Storm:
    """Each fault returns whether it cost work that had begun."""

    def __init__(self, cluster, **settings):
        self._cluster = cluster
        self._settings = settings | {"checkpoint_every": 5}
        self._random = random.Random(f"{SEED} {settings}")
        self.workers = [cluster.start_endless(**self._settings) for _ in range(SLOTS)]
        self._shard = 0
        self._wait_for_workers()

    def rage(self, counts):
        plan = [fault for fault, count in counts.items() for _ in range(count)]
        self._random.shuffle(plan)
        misses = 0
        for fault in plan:
            while not self._strike(fault):
                misses += 1
                assert misses < 20 + 5 * len(plan), "the faults do not strike in mid-step"
        hits = {fault.__name__: count for fault, count in counts.items()}
        print(f"in mid-step: {hits}; between steps: {misses}")

    def _strike(self, fault):
        time.sleep(self._random.uniform(0, 0.05))
        return fault()

    def _wait_for_workers(self):
        for worker in self.workers:
            worker.expect("began")

    def _progress(self):
        self._cluster.wait_for_progress(self.workers)

    def kill_worker(self):
        before = len(self._cluster.logged(REPEATED))
        victim = self._random.randrange(SLOTS)
        self.workers[victim].kill()
        self.workers[victim] = self._cluster.start_endless(**self._settings)
        self._progress()
        return len(self._cluster.logged(REPEATED)) > before

    def kill_server(self):
        self._wait_for_workers()  # One that loses a server in its constructor may exit with 75.
        shard = self._shard
        struck = self._rolls_back(lambda: self._cluster.restart_server(shard))
        self._shard = (shard + struck) % len(self._cluster.servers)
        return struck

    def pause_worker(self):
        lost = f"{REPEATED}|takes it over"
        before = len(self._cluster.logged(lost))
        victim = self._random.choice(self.workers)
        self._pause(victim, lambda: len(self._cluster.logged("has been silent")))
        said = len(victim.output)
        wait_until(lambda: "began" in victim.output[said:] or not victim.running(), "its return")
        self._progress()
        return len(self._cluster.logged(lost)) > before

    def _pause_server(self, shard):
        def rejoins():
            return sum(worker.output.count("reconnects to the job") for worker in self.workers)

        return self._rolls_back(lambda: self._pause(self._cluster.servers[shard], rejoins))

    def pause_coordinator(self):
        return self._pause_server(0)

    def pause_other_server(self):
        return self._pause_server(1)

    @staticmethod
    def _pause(process, complaints):
        before = complaints()
        process.signal(signal.SIGSTOP)
        wait_until(lambda: complaints() > before, "the pause to be noticed")
        process.signal(signal.SIGCONT)

    def _rolls_back(self, fault):
        before = len(self._cluster.logged(RESUMED))
        reached = self._cluster.furthest_step()
        fault()
        self._progress()
        return any(int(step) <= reached for step in self._cluster.logged(RESUMED)[before:])


TRANSPORTS = {
    "shared": {},
    "tcp": {"shared_memory": 0},
    "striped": {"shared_memory": 0, "connections": 3},
}


@pytest.mark.parametrize(
    ("variant", "transport"),
    [*((v, "shared") for v in VARIANTS), ("table", "tcp"), ("plain", "striped")],
)
def test_kills_of_workers_and_servers(cluster, alone, variant, transport):
    storm = Storm(cluster, variant=variant, **TRANSPORTS[transport])
    storm.rage({storm.kill_worker: WORKER_KILLS, storm.kill_server: SERVER_KILLS})
    steps, outcome = cluster.finish(storm.workers)
    assert len(cluster.logged(REPEATED)) >= WORKER_KILLS
    assert len(cluster.logged(RESUMED)) >= SERVER_KILLS
    assert outcome == alone(steps, variant)


@pytest.mark.parametrize("fault", ["pause_worker", "pause_coordinator", "pause_other_server"])
def test_pauses_longer_than_a_lease(cluster, alone, fault):
    storm = Storm(cluster, variant="table", timeout=3)
    storm.rage({getattr(storm, fault): PAUSES})
    steps, outcome = cluster.finish(storm.workers)
    assert outcome == alone(steps, "table")
