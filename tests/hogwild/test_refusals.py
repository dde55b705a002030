"""What an asynchronous job cannot do is an error that names it."""

import pytest
import torch

import shardstep
from tests.hogwild.tally import Tally


@pytest.mark.parametrize(
    ("wrong", "phrase"),
    [
        ({"mode": "hogwild"}, "mode is .hogwild., and it must be one of: sync, async"),
        ({"slots": 2}, "slots are for synchronous jobs"),
        ({"max_staleness": -1}, "max_staleness is -1"),
        ({"mode": "sync", "max_staleness": 1}, "max_staleness .* only for"),
        ({"mode": "sync", "scale_by_staleness": True}, "scale_by_staleness are only for"),
    ],
)
def test_a_bad_setting(settings, wrong, phrase):
    with pytest.raises(shardstep.UsageError, match=phrase):
        Tally(**settings | wrong)


def attach(settings, dim=64):
    with pytest.raises(shardstep.MismatchError) as refusal:
        Tally(dim, **settings)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("other", "dim", "phrases"),
    [
        ({"mode": "sync"}, 64, ["asynchronous"]),
        ({"max_staleness": 3}, 64, ["max_staleness"]),
        ({"scale_by_staleness": True}, 64, ["scale_by_staleness"]),
        ({}, 65, ['"table"', "[64]", "[65]"]),
    ],
)
def test_a_misfit_is_turned_away_and_the_job_goes_on(pair, settings, other, dim, phrases):
    worker = Tally(**settings)
    with worker.optimizer:
        for message in pair.run(attach, settings | other, dim):
            assert all(phrase in message for phrase in phrases), message
        worker.push()
        assert worker.counts() == [[1]] * 3


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda o: o.average_gradients(), r"average_gradients\(\) needs every rank"),
        (lambda o: o.job.push_weights(), r"push_weights\(\) needs every rank"),
        (lambda o: o.load_state_dict(o.state_dict()), r"load_state_dict\(\) needs every rank"),
        (lambda o: next(o.job.slots(1)), "for elastic and fixed jobs"),
    ],
)
def test_a_call_for_another_mode(settings, call, phrase):
    worker = Tally(**settings)
    with worker.optimizer:
        with pytest.raises(shardstep.UsageError, match=phrase):
            call(worker.optimizer)
        worker.push()
        assert worker.counts() == [[1]] * 3


def test_edited_weights(settings):
    worker = Tally(**settings)
    with worker.optimizer:
        with torch.no_grad():
            worker.dense.add_(1)
        with pytest.raises(shardstep.UsageError, match='"dense" was edited'):
            worker.push()


def test_stock_clipping(settings):
    model = torch.nn.Linear(2, 2)
    stock = torch.optim.SGD(model.parameters())
    with shardstep.DistributedOptimizer(model, stock, **settings) as optimizer:
        model(torch.ones(2)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with pytest.raises(shardstep.UsageError, match="clip_grad_norm_"):
            optimizer.step()
