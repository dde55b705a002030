"""Several workers at once, over connections that break."""

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch.distributed as dist

from tests.hogwild.tally import Tally
from tests.proxy import Proxy

EACH = 40


def push_all(settings, first_index=0, start_together=False):
    index = first_index + dist.get_rank()
    if index >= 4:
        return None
    worker = Tally(**settings)
    with worker.optimizer:
        if start_together:
            dist.barrier()
        seen = {n: worker.push(n) for n in range(index * EACH, (index + 1) * EACH)}
    return seen, worker.job.staleness


def check_the_outcome(settings, results):
    """Returns the true staleness of each push, which owes nothing to what the job reports."""
    total = EACH * len(results)
    reader = Tally(resume="must", **settings)
    with reader.optimizer:
        assert reader.counts() == [[total]] * 3
        assert reader.job.step == total
        places = reader.places()
    assert sorted(places.values()) == list(range(total))
    assert [sum(reported.values()) for _, reported in results] == [EACH] * len(results)
    return [places[number] - count for seen, _ in results for number, count in seen.items()]


@pytest.mark.parametrize("bound", [None, 0, 2])
def test_four_workers_push_exactly_once_across_cut_connections(rank_groups, settings, bound):
    settings |= {"max_staleness": bound}
    with contextlib.ExitStack() as stack:
        proxies = [
            stack.enter_context(Proxy(address, mean_bytes=600_000, seed=seed))
            for seed, address in enumerate(settings["servers"].split(","))
        ]
        unreliable = settings | {"servers": [proxy.address for proxy in proxies]}
        pool = stack.enter_context(ThreadPoolExecutor())
        # Shards dial the coordinator at the address that the first worker gives. So the first goes
        # round the proxies, and only keeps the job open.
        with Tally(**settings).optimizer as founder:
            calls = [
                pool.submit(rank_groups[n].run, push_all, unreliable, 3 * (3 - n)) for n in (3, 2)
            ]
            while wait(calls, timeout=0.01).not_done:
                founder.job.join()  # Under a bound, an idle worker would hold the others up.
        results = [result for call in calls for result in call.result() if result]
    cuts = [cut for proxy in proxies for cut in proxy.cuts]
    assert len(results) == 4 and len(cuts) >= 10 and set(cuts) == {"push", "answer"}
    staleness = check_the_outcome(settings, results)
    if bound is not None:
        assert max(staleness) <= bound
        assert max(max(reported) for _, reported in results) <= bound


def test_without_a_bound_pushes_are_stale_and_are_reported_so(rank_groups, settings):
    results = rank_groups[3].run(push_all, settings, 0, True)
    staleness = check_the_outcome(settings, results)
    assert max(staleness) >= 2
    reported = sum((collections.Counter(each) for _, each in results), collections.Counter())
    # A report is of the push's stalest chunk, and the true figure is of one chunk.
    pairs = zip(sorted(staleness), sorted(reported.elements()), strict=True)
    assert all(true <= told <= 2 * EACH for true, told in pairs)
