"""An elastic job's result does not depend on who computes its slots, and is DDP's."""

import itertools

import pytest
import torch

from tests.elastic import script
from tests.elastic.cluster import begun, result
from tests.elastic.forks import Forked
from tests.elastic.script import SLOTS, VARIANTS

STEPS = 20


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("count", [1, 2, 4, 6])
def test_any_number_of_workers_gives_the_same_bits(cluster, alone, tmp_path, variant, count):
    gate = tmp_path / "gate"
    workers = [cluster.start(script.train, STEPS, variant, 0.004, gate) for _ in range(count)]
    for worker in workers:
        worker.expect("attached")
    gate.touch()
    assert result(*workers) == alone(STEPS, variant)
    shares = [begun(worker) for worker in workers]
    assert sum(map(bool, shares)) >= min(count, 2)
    every_slot = list(itertools.product(range(STEPS), range(SLOTS)))
    assert sorted(itertools.chain(*shares)) == every_slot


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_changing_number_of_workers_gives_the_same_bits(cluster, alone, variant):
    workers = []
    for count in (1, 3, 6, 2, 5):
        while len(workers) > count:
            workers.pop(0).kill()
        workers += [cluster.start_endless(variant=variant) for _ in range(count - len(workers))]
        for worker in workers:
            worker.expect("began")
        cluster.wait_for_progress(workers)
    steps, outcome = cluster.finish(workers)
    assert outcome == alone(steps, variant)


@pytest.mark.parametrize("variant", ["plain", "scaler"])
def test_the_weights_are_those_of_ddp_with_a_rank_for_each_slot(cluster, host, tmp_path, variant):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    result(*(cluster.start(script.train, STEPS, variant, out=out) for out in (ours, None, None)))
    weights, scale, seeds = torch.load(ours)
    assert len({seed for of_step in seeds for seed in of_step}) == STEPS * SLOTS
    arguments = (variant, seeds, tmp_path / "store", theirs)
    for rank in [
        Forked(host, script.train_with_ddp, r, *arguments, variables={"GLOO_SOCKET_IFNAME": "lo"})
        for r in range(SLOTS)
    ]:
        rank.succeeds()
    expected, expected_scale = torch.load(theirs)
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
    assert scale == expected_scale
    first = script.Net(variant).state_dict()
    assert all((weights[name] - first[name]).abs().max() > 1e-3 for name in first)


def test_the_seed_of_the_job_changes_the_result(cluster, alone):
    assert result(cluster.start(script.train, STEPS, seed=1)) != alone(STEPS)


def test_a_finished_job_goes_on_to_a_later_step(cluster, alone):
    for steps in (9, 9, STEPS):
        assert result(cluster.start(script.train, steps, "scaler")) == alone(steps, "scaler")
