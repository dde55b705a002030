"""mean(), after_step and Validation, and what they refuse."""

import itertools
import math

import pytest
import torch
from torch import nn, optim

import shardstep
from shardstep import MismatchError, UsageError, Validation
from tests.loops.training import Journal, batches, learn

both_kinds = pytest.mark.parametrize("slots", [3, None], ids=["elastic", "fixed"])


def means_of_a_plain_loop(settings):
    model, rank = nn.Linear(2, 2), shardstep.rank()
    with shardstep.DistributedOptimizer(model, optim.SGD(model.parameters()), **settings) as opt:
        losses = []
        for step in range(3 if rank == 0 else 2):
            losses.append(opt.job.mean(torch.tensor(step + rank, dtype=torch.float32), 1 + rank))
            opt.job.mean(math.nan if rank == 1 else 7, 1 - rank, "rare")
            learn(model, opt)
        assert opt.job.means["rare"] == 7
        return [f"{loss:.3f}" for loss in losses]


@pytest.mark.parametrize("settings", [{}, {"overlap": True}, {"step_on": "workers"}], ids=str)
def test_a_mean_is_weighted_over_the_ranks_that_step(pair, settings):
    assert pair.run(means_of_a_plain_loop, settings) == [
        ["0.667", "1.667", "2.000"],
        ["0.667", "1.667"],
    ]


def test_an_asynchronous_step_has_its_own_values(wrap):
    model, optimizer = wrap(None, mode="async")
    loss = optimizer.job.mean(3, 2)
    learn(model, optimizer)
    assert (float(loss), optimizer.job.means) == (3, {"loss": 3})


def test_a_slot_that_is_given_back_leaves_nothing_in_the_mean(wrap):
    optimizer = wrap()[1]
    for _ in optimizer.job.slots(1):
        optimizer.job.mean(1000)
        break
    for _, slot in optimizer.job.slots(1):
        optimizer.job.mean(slot)
        optimizer.step()
    assert optimizer.job.means == {"loss": 1}


@both_kinds
def test_validation_follows_every_so_many_steps_and_the_last(wrap, slots):
    model, optimizer = wrap(slots)
    job, found = optimizer.job, {}
    model[0].eval()

    def evaluate(batch):
        assert not (model[1].training or torch.is_grad_enabled())
        job.mean(batch.double().mean(), len(batch))

    for _ in job.slots(
        5,
        validation=Validation(range(10), 4, evaluate, every=2),
        after_step=lambda step: found.update({step: job.validation}),
    ):
        assert [model.training, model[0].training, model[1].training] == [True, False, True]
        learn(model, optimizer)
    assert found == {1: {}, 2: {"loss": 4.5}, 3: {}, 4: {"loss": 4.5}, 5: {"loss": 4.5}}
    assert job.validation == {"loss": 4.5}


@both_kinds
def test_the_schedule_is_stepped_once_whether_the_loop_ends_or_breaks(wrap, slots):
    def run(steps, breaks_at=None):
        model, optimizer = wrap(slots, resume="allow")
        scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        with optimizer:
            for step, slot in optimizer.job.slots(steps, scheduler=scheduler, after_step=str):
                assert scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]]
                assert scheduler.get_last_lr() == [0.1 / 2**step]
                learn(model, optimizer)
                if (step, slot + 1) == (breaks_at, optimizer.job.slot_count):
                    break
        return scheduler.last_epoch

    run(9, breaks_at=1)
    assert (run(4), run(4), run(6)) == (4, 4, 6)


@both_kinds
@pytest.mark.parametrize("is_chained", [False, True])
def test_a_scheduler_that_the_body_steps_is_not_stepped_again(wrap, slots, is_chained):
    def run(breaks_at=None):
        model, optimizer = wrap(slots, resume="allow")
        scheduler = inner = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if is_chained:
            scheduler = optim.lr_scheduler.ChainedScheduler([inner])
        with optimizer:
            for step, _ in optimizer.job.slots(6, scheduler=scheduler):
                learn(model, optimizer)
                scheduler.step()
                if step == breaks_at:
                    break
        return inner.last_epoch, optimizer.param_groups[0]["lr"]

    run(breaks_at=2)
    assert run() == (6, 0.1 / 2**6)


@both_kinds
def test_each_hook_counts_once_and_in_its_own_loop_wherever_a_run_ends(wrap, slots):
    def run(stop=None):
        optimizer, journal = wrap(slots, resume="allow")[1], Journal()
        job = optimizer.job
        job.register_state("journal", journal)
        with optimizer:
            for name, steps in (("A", 2), ("B", 5)):
                for step, slot in job.slots(
                    steps,
                    each_step=lambda step, name=name: journal.append(f"{name} before {step}"),
                    after_step=lambda step, name=name: journal.append(f"{name} after {step}"),
                ):
                    if stop == ("before", step):
                        return None
                    optimizer.step()
                    if stop == ("after", step) and slot + 1 == job.slot_count:
                        return None
        return journal

    for stop in (("before", 1), ("after", 1), ("after", 2), ("before", 4)):
        run(stop)
    assert run() == [
        f"{'AABBB'[step]} {hook}"
        for step in range(5)
        for hook in (f"before {step}", f"after {step + 1}")
    ]


@both_kinds
def test_epochs_are_whole_when_the_batches_change_between_loops(wrap, slots):
    def run(stages):
        with wrap(slots, resume="allow")[1] as optimizer:
            for _ in optimizer.job.slots(1):
                optimizer.step()
            taken = [
                batches(optimizer, range(count), size, epochs=epoch + 1)
                for epoch, (count, size) in enumerate(stages)
            ]
        assert (optimizer.job.epoch, optimizer.job.epoch_ended) == (len(stages), True)
        return [sorted(itertools.chain.from_iterable(each)) for each in taken]

    stages = [(48, 4), (48, 8), (48, 2), (30, 5)]
    assert run(stages[:2]) == [[*range(48)]] * 2
    assert run(stages) == [[], [], [*range(48)], [*range(30)]]


def test_a_worker_with_another_validation_is_turned_away(wrap):
    optimizer = wrap()[1]
    for number, _ in enumerate(optimizer.job.slots(1, validation=Validation(range(9), 3, str))):
        if number == 0:
            with (
                pytest.raises(MismatchError, match="with 3 batches of validation"),
                wrap(rank=1, world_size=2)[1] as other,
            ):
                next(other.job.slots(1, validation=Validation(range(9), 1, str)))
        optimizer.step()


def leave_before_the_validation():
    model = nn.Linear(2, 2)
    with shardstep.DistributedOptimizer(model, optim.SGD(model.parameters())) as optimizer:
        try:
            for _ in optimizer.job.slots(1, validation=Validation(range(4), 1, str)):
                optimizer.step()
                if optimizer.job.rank == 1:
                    break
        except MismatchError as error:
            return str(error)
    return None


def test_a_validation_that_lacks_a_rank_gives_no_result(pair):
    assert "some ranks have left their loop" in pair.run(leave_before_the_validation)[0]


def twice_without_a_name(optimizer):
    optimizer.job.mean(1)
    optimizer.job.mean(2)


def twice_in_a_slot(optimizer):
    for _ in optimizer.job.slots(1):
        optimizer.step()
        optimizer.step()


MISUSES = {
    "twice without a name": twice_without_a_name,
    "weight is -1": lambda o: o.job.mean(1, -1),
    "not known yet": lambda o: float(o.job.mean(1)),
    "not in after_step": lambda o: batches(o, range(9), 1, 2, after_step=lambda _: o.step()),
    "or a validation": lambda o: batches(
        o, range(9), 1, 1, validation=Validation([1], 1, lambda _: o.step())
    ),
    "without calling step": lambda o: list(o.job.slots(1)),
    "twice for one slot": twice_in_a_slot,
    "is empty": lambda o: Validation([], 1, str),
    "every is 0": lambda o: Validation([1], 1, str, every=0),
    "may have 65536 batches": lambda o: next(
        o.job.slots(1, validation=Validation(range(10**9), 1, str))
    ),
}


@both_kinds
@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(wrap, slots, message):
    with pytest.raises(UsageError, match=message):
        MISUSES[message](wrap(slots)[1])
