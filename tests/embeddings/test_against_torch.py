"""Sparse embeddings and tables against DDP on Gloo, and alone against local training."""

import pytest
import torch

from tests.embeddings.parity import OPTIMIZERS, Case, compare

each_home = pytest.mark.parametrize("on_servers", [False, True], ids=["sparse=True", "table"])
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS)
VARIANTS = {
    "bag of sums": {"bag": "sum"},
    "bag of means": {"bag": "mean"},
    "clipping": {"clip": 0.05},
    "overflow": {"scaled": True},
    "overflow and clipping": {"scaled": True, "clip": 0.05},
    "accumulation": {"parts": 3},
}


def against_ddp(ranks, case):
    first, *others = ranks.run(compare, case)
    assert all(torch.equal(first, other) for other in others)


@each_home
@each_optimizer
def test_an_embedding(ranks, on_servers, optimizer):
    against_ddp(ranks, Case(on_servers, optimizer))


@each_home
@each_optimizer
@pytest.mark.parametrize("variant", [*VARIANTS, "join"])
def test_a_variant(pair, on_servers, optimizer, variant):
    against_ddp(pair, Case(on_servers, optimizer, **VARIANTS.get(variant, {"uneven": True})))


@pytest.mark.parametrize("fetch", ["now", "ahead"])
def test_fetching_changes_no_result(pair, fetch):
    against_ddp(pair, Case(True, "adagrad", fetch=fetch, scaled=True))


@each_home
@each_optimizer
@pytest.mark.parametrize("variant", ["bag of sums", "overflow and clipping", "accumulation"])
def test_one_asynchronous_worker(settings, on_servers, optimizer, variant):
    compare(Case(on_servers, optimizer, **VARIANTS[variant]), False, mode="async", **settings)


@pytest.mark.parametrize("bound", [None, 0])
def test_one_asynchronous_worker_that_prefetches(settings, bound):
    case = Case(True, "adagrad", fetch="ahead")
    compare(case, False, mode="async", max_staleness=bound, **settings)
