"""The contenders that several benchmarks have."""

import dataclasses
from functools import partial

from tests.bench import contender, report
from tests.bench.turns import HERE, Contender, take_turns

OURS = "Shardstep, default"
OVERLAP = "Shardstep, overlap"
TUNED = "DDP, tuned"
BACKEND = "Shardstep's backend, stock clipping"
ON_WORKERS = 'Shardstep, step_on="workers", stock clipping'


def ours(label, workload, servers=(HERE,), variables=None, **settings):
    train = partial(contender.with_shardstep, **settings)
    return Contender(label, train, workload, servers, variables or {})


def tuned_ddp(workload, bucket_sizes, label=TUNED, **settings):
    """One for each size. Ratios are against the fastest."""
    for size in bucket_sizes:
        train = partial(contender.tuned_ddp, bucket_cap_mb=size, **settings)
        yield Contender(f"{label}, {size} MiB buckets", train, workload, tuned_malloc=True)


def compute_alone(workload):
    label = "Forward and backward alone"
    return Contender(label, contender.compute_alone, workload, tuned_malloc=True)


def run_race(name, setting, plan, contenders, steps, **where):
    turn = "1 step" if steps == 1 else f"{steps} steps"
    report.title(name, f"{setting}, {plan.rounds} rounds of {turn}")
    return take_turns(plan, contenders, steps, **where)


def with_stock_clipping(workload, bucket_sizes, servers):
    for each in tuned_ddp(workload, bucket_sizes, BACKEND, clips=True, backend="shardstep"):
        yield dataclasses.replace(each, servers=servers)
    yield Contender(ON_WORKERS, contender.on_workers, workload, servers)
