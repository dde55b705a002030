"""What replicas=2 costs, and how long training pauses when a server is lost or a job is moved."""

import contextlib
import itertools
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch

import shardstep
from tests.bench import report
from tests.bench.contender import stepper
from tests.bench.lineup import ours, run_race
from tests.bench.links import LINKS, slow_hosts
from tests.bench.network import MEGABITS, Network
from tests.bench.race import MIB, THREADS, TUNING, WORKERS
from tests.bench.workloads import WORKLOADS
from tests.elastic.forks import Forked
from tests.processes import Host
from tests.replicas.cluster import TERM, Cluster

DENSE = WORKLOADS["dense"]
JOBS = {"Fixed": {}, "Elastic": {"slots": WORKERS}}
KEPT = 3
"""The default of checkpoint_keep."""
SERVER_LISTS = ([0, 1], [0, 1, 2, 3], [0, 1, 2])
CALM_STEPS = 5
"""So many undisturbed steps give the ordinary step time."""


def replicas(plan):
    _cost(plan)
    _lost_servers()
    _moves()


def _cost(plan):
    cases = [(copies, hosts) for hosts in (4, 8) for copies in (1, 2)]
    labels = ["replicas={} on {} server hosts".format(*case) for case in cases]
    with Network() as network:
        workers, servers = slow_hosts(network, 4, 8)
        contenders = [
            ours(label, LINKS, servers[:hosts], replicas=copies)
            for label, (copies, hosts) in zip(labels, cases, strict=True)
        ]
        setting = f"4 worker hosts, every link at {MEGABITS} Mbit/s each way, CUBIC, Adam"
        results = run_race("replicas", setting, plan, contenders, steps=3, workers=workers)
    report.table(
        ["", "Sum of the servers' peak MiB"],
        [[label, f"{each.server_peak / MIB:.0f}"] for label, each in results.items()],
    )
    one_on_4, two_on_4, one_on_8, two_on_8 = labels
    results.compare("links, replicas=2 on 4 hosts", two_on_4, "replicas=1 on 4 hosts", one_on_4)
    for peer, label, target in (("4 hosts", one_on_4, 0.8), ("8 hosts", one_on_8, None)):
        workload = "links, replicas=2 on 8 hosts"
        results.compare(workload, two_on_8, f"replicas=1 on {peer}", label, target)


def _train(checkpoints=0, **settings):
    """Prints when it begins each step, which shows that the step before is complete."""
    torch.set_num_threads(THREADS)
    model = DENSE.model()
    adam = torch.optim.Adam(model.parameters())
    with shardstep.DistributedOptimizer(model, adam, shared_memory=0, **settings) as optimizer:
        job, step = optimizer.job, stepper(DENSE, model, optimizer)
        job.checkpoint()  # The one at the start would be written during the timing.
        for _ in range(checkpoints):
            step()
            job.checkpoint()
        for number, _ in job.slots(2**31):
            print(f"began {number} {time.monotonic_ns()}")
            step()


class _DenseCluster(Cluster):
    def show_logs(self):
        """They would come between the tables."""

    def start(self, kind, rank, count, places=None, last=None, **settings):
        variables = {"SHARDSTEP_SERVERS": self.addresses(places), "SHARDSTEP_JOB": "job"}
        variables |= TUNING | {"RANK": rank, "WORLD_SIZE": count}
        return Forked(self.host, _train, variables=variables, **JOBS[kind], **settings)

    def completions(self):
        """When each step was first complete on any worker. A repeated step counts once."""
        first = {}
        for worker in self.workers:
            for step, nanoseconds in re.findall(r"began (\d+) (\d+)\n", worker.output):
                first.setdefault(step, []).append(int(nanoseconds) / 1e9)
        return sorted(map(min, first.values()))

    def gaps(self, since):
        """The seconds between completed steps, for those that were completed after that time."""
        return [b - a for a, b in itertools.pairwise(self.completions()) if b > since]

    def ordinary_step(self):
        self.wait_for_progress()
        since = time.monotonic()
        self.wait_for_progress(CALM_STEPS)
        return statistics.median(self.gaps(since))

    def time_of(self, condition, what):
        self.wait_until(condition, what)
        return time.monotonic()


@contextlib.contextmanager
def _running(kind, size, **settings):
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        cluster = _DenseCluster(host, Path(folder), size)
        cluster.launch(kind, WORKERS, **settings)
        cluster.wait_for_progress(1)
        yield cluster


def _lose(cluster, place):
    """Seconds: the pause, until whole without it, until whole with it, and the longest gap."""
    terms = len(cluster.logged(TERM))
    killed = time.monotonic()
    cluster.servers[place].kill()
    # A step whose weights were on their way may end just after the kill. It is left out.
    taken_over = cluster.time_of(lambda: len(cluster.logged(TERM)) > terms, "a new coordinator")
    whole = cluster.time_of(lambda: cluster.is_whole(without=[place]), "all copies")
    cluster.destroy(place)
    cluster.wait_for_progress()
    resumed = next(each for each in cluster.completions() if each > taken_over)

    revived = time.monotonic()
    cluster.revive(place)
    back = cluster.time_of(cluster.is_whole, "all copies on all servers")
    cluster.wait_for_progress()
    return resumed - killed, whole - killed, back - revived, max(cluster.gaps(revived))


def _lost_servers():
    report.title(
        "replicas", f"The dense model, {WORKERS} workers, replicas=2, each of 3 servers killed once"
    )
    rows, pauses, usual = [], {}, {}
    chance = random.Random(0)
    for kind in JOBS:
        with _running(kind, size=3, replicas=2) as cluster:
            cluster.wait_until(cluster.is_whole, "all copies")
            usual[kind] = cluster.ordinary_step()
            for place in range(3):
                time.sleep(chance.uniform(0, usual[kind]))  # To any point of a step.
                seconds = _lose(cluster, place)
                pauses.setdefault(kind, []).append(seconds[0])
                rows.append([f"{kind} job, server {place}", *(f"{each:.2f}" for each in seconds)])
    header = ["Seconds", "Kill to next step", "Kill to 2 copies", "Restart to 2 copies"]
    report.table([*header, "Longest gap after restart"], rows)
    for kind, seconds in pauses.items():
        job = f"{kind.lower()} job"
        report.note(f"{job}, an ordinary step: {usual[kind]:.2f} s")
        report.verdict(f"{job}, median pause", statistics.median(seconds), " s", at_most=2)
        report.verdict(f"{job}, worst pause", max(seconds), " s", at_most=2)


def _moves():
    report.title("replicas", f"The dense model, {WORKERS} workers, replicas=1, each move made once")
    rows = []
    with _running("Fixed", 4, places=SERVER_LISTS[0], replicas=1, checkpoints=KEPT) as cluster:
        for old, new in itertools.pairwise(SERVER_LISTS):
            usual = cluster.ordinary_step()
            began = time.monotonic()
            cluster.move(old, new)
            cluster.wait_for_progress()
            # The number of shards changes, so the move has written every part that has the new one.
            parts = list(cluster.folder.glob(f"*/jobs/*/*.shard-*-of-{len(new)}.sst"))
            rows.append(
                [
                    f"{len(old)} servers to {len(new)}",
                    f"{max(cluster.gaps(began)):.2f}",
                    f"{usual:.2f}",
                    str(len(parts) // len(new)),
                    f"{sum(part.stat().st_size for part in parts):,}",
                ]
            )
    header = ["Move", "Longest gap, s", "Ordinary step, s", "Checkpoints moved", "Bytes moved"]
    report.table(header, rows)
