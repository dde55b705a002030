"""Workers that take turns, so that each push's staleness is known."""

import pytest
import torch.distributed as dist

import shardstep
from tests.hogwild.tally import TABLE_IDS, Tally, rank_1_after_rank_0
from tests.processes import wait_until


def busy_then_late(settings):
    worker = Tally(**settings)
    with worker.optimizer:
        dist.barrier()
        with rank_1_after_rank_0() as rank:
            before = (worker.job.step, worker.counts())
            for _ in range(3 if rank == 0 else 1):
                worker.push()
            outcome = before, (worker.job.step, worker.counts()), worker.job.staleness
    return outcome


def test_nobody_waits_for_an_idle_worker_and_its_weights_stand_still(pair, settings):
    busy, late = pair.run(busy_then_late, settings)
    assert busy[1:] == ((3, [[3]] * 3), {0: 3})
    # A lookup reads a table's rows as they are on the servers.
    assert late == ((0, [[0], [0], [3]]), (4, [[4]] * 3), {3: 1})


@pytest.mark.parametrize("chunk_bytes", [2**14, 2**20], ids=["small chunks", "large chunks"])
def test_scaling_divides_the_rate_by_one_more_than_the_staleness(pair, settings, chunk_bytes):
    settings |= {"scale_by_staleness": True, "chunk_bytes": chunk_bytes}
    _, (_, after, _) = pair.run(busy_then_late, settings)
    assert after == (4, [[3.25]] * 3)


def late_with_a_table_alone(settings):
    table = shardstep.Embedding("t", 2, optimizer="sgd", lr=1, init_std=0)
    with shardstep.DistributedOptimizer(table, scale_by_staleness=True, **settings) as optimizer:
        rows = table(TABLE_IDS)
        dist.barrier()
        with rank_1_after_rank_0() as rank:
            for _ in range(3 if rank == 0 else 1):
                (-rows.sum()).backward()
                optimizer.step()
                rows = table(TABLE_IDS)
    return optimizer.job.staleness, rows.unique().tolist()


def test_a_model_of_tables_alone_has_a_staleness(pair, settings):
    assert pair.run(late_with_a_table_alone, settings) == [({0: 3}, [3]), ({3: 1}, [3.25])]


def hurry_or_dawdle(settings):
    with rank_1_after_rank_0() as rank:
        worker = Tally(max_staleness=2, **settings)
    with worker.optimizer:
        if rank == 0:
            wait_until(lambda: worker.counts()[2] == [2], "two pushes of the fast worker")
        for _ in range(1 if rank == 0 else 10):
            worker.push()
    return worker.job.step, worker.job.staleness


def test_a_bound_holds_a_fast_worker_back(pair, settings):
    (_, slow), (steps, _) = pair.run(hurry_or_dawdle, settings)
    assert (slow, steps) == ({2: 1}, 11)
