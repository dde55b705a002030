"""slots(), loader() and each_step in one process, and what they refuse."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import optim

import shardstep
from shardstep import UsageError
from tests.loops.training import batches, learn

SLOTS = 3


def test_the_loader_gives_each_example_at_most_once_in_an_epoch(wrap):
    taken = batches(wrap()[1], range(26), 4, 4)
    assert [len(batch) for batch in taken] == [4] * 4 * SLOTS
    first, second = np.reshape(taken, (2, 24)).tolist()
    assert len(set(first)) == len(set(second)) == 24
    assert sorted(first) != first != second


def test_the_loader_can_keep_the_order_and_collate_as_told(wrap):
    taken = batches(wrap()[1], range(7), 2, 2, shuffle=False, collate_fn=lambda b: -np.array(b))
    assert taken == [[0, -1], [-2, -3], [-4, -5]] * 2


def test_the_loader_of_a_resumed_job_goes_on_at_its_place(wrap):
    whole = batches(wrap(name="whole")[1], range(26), 4, 5)
    with wrap(name="split")[1] as optimizer:
        first = batches(optimizer, range(26), 4, 3)
    assert first + batches(wrap(name="split", resume="must")[1], range(26), 4, 5) == whole
    assert batches(wrap(name="other", seed=1)[1], range(26), 4, 5) != whole


def test_a_loader_that_is_run_again_takes_as_many_more_steps(wrap, capfd):
    whole = batches(wrap(name="whole")[1], range(26), 4, 6)
    with wrap(name="epochs")[1] as optimizer:
        taken = [batch for _ in range(2) for batch in batches(optimizer, range(26), 4, 2)]
    optimizer = wrap(name="epochs", resume="must")[1]
    taken += [batch for _ in range(3) for batch in batches(optimizer, range(26), 4, 2)]
    assert taken == whole
    assert "does nothing" not in capfd.readouterr().err
    assert batches(optimizer, range(26), 4, 3) == []
    assert "does nothing. Steps count from the start of the job: pass 9" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("examples", "size", "shuffle"), [(27, 4, True), (26, 2, True), (26, 4, False)]
)
def test_a_worker_with_other_batches_is_turned_away_and_the_job_goes_on(
    wrap, examples, size, shuffle
):
    optimizer = wrap()[1]
    for number, _ in enumerate(optimizer.job.loader(range(26), 4, 2)):
        if number in (0, SLOTS):
            with (
                pytest.raises(shardstep.MismatchError, match="takes batches of 4 from 26 examples"),
                wrap(rank=1, world_size=2)[1] as other,
            ):
                batches(other, range(examples), size, 2, shuffle=shuffle)
        optimizer.step()
    assert (number + 1, optimizer.job.step) == (2 * SLOTS, 2)


def test_batches_may_change_with_the_loop_and_a_resumed_run_says_so(wrap, capfd):
    with wrap()[1] as optimizer:
        batches(optimizer, range(26), 4, 1)
        next(optimizer.job.loader(range(26), 3, 9))
        assert len(batches(optimizer, range(30), 2, 2)[0]) == 2
    assert "warning" not in capfd.readouterr().err
    batches(wrap(resume="must")[1], range(30), 5, 3)
    assert "took batches of 2 from 30 examples" in capfd.readouterr().err


class Counter:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return self.count

    def load_state_dict(self, count):
        self.count = count


class Clock(Counter):
    def state_dict(self):
        self.count += 1
        return self.count


@pytest.mark.parametrize("with_scaler", [False, True])
@pytest.mark.parametrize(
    "what", ["lr of parameter group 0", 'state "counter"', 'buffer "1.running_mean"']
)
def test_a_change_after_step_is_refused(wrap, what, with_scaler):
    model, optimizer = wrap()
    scheduler, counter = optim.lr_scheduler.StepLR(optimizer, 1, 0.9), Counter()
    optimizer.job.register_state("counter", counter)
    scaler = shardstep.GradScaler("cpu") if with_scaler else None
    with pytest.raises(UsageError, match=f"{what} was changed after step.*scheduler=.*each_step="):
        for _ in optimizer.job.slots(3, scaler=scaler):
            learn(model, optimizer)
            if what.startswith("lr"):
                scheduler.step()
            counter.count += "counter" in what
            model[1].running_mean += "buffer" in what
    assert optimizer.job.step <= 1


def test_a_change_between_loops_is_refused(wrap):
    _, optimizer = wrap()
    batches(optimizer, range(26), 4, 1)
    optimizer.param_groups[0]["lr"] /= 10
    with pytest.raises(UsageError, match="lr of parameter group 0 was changed between two loops"):
        batches(optimizer, range(26), 4, 2)


def test_a_change_that_the_job_makes_too_is_no_loss(wrap):
    model, optimizer = wrap()
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    optimizer.job.register_state("clock", Clock())
    for _ in optimizer.job.slots(4, scheduler=scheduler):
        learn(model, optimizer)
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.025


def test_every_generator_is_seeded_for_each_slot(wrap):
    def draws(name, disturb):
        _, optimizer = wrap(name=name)
        drawn = []
        for step, slot in optimizer.job.slots(2, each_step=disturb):
            assert torch.initial_seed() == optimizer.job.slot_seed(step, slot)
            drawn += [torch.rand(1).item(), random.random(), np.random.rand()]
            optimizer.step()
        return drawn

    drawn = draws("quiet", None)
    assert len(set(drawn)) == 2 * SLOTS * 3
    assert draws("noisy", lambda _: (torch.rand(1), random.random(), np.random.rand())) == drawn


def test_each_step_sees_the_weights_of_its_step_and_disturbs_nothing(wrap):
    model, optimizer = wrap(name="stopping")
    expected = []
    for steps in range(5):
        for _ in optimizer.job.slots(steps):
            learn(model, optimizer)
        expected.append((steps, optimizer.job.digest()))
    assert len({digest for _, digest in expected}) == 5

    model, optimizer = wrap(name="looking")
    seen = []

    def look(step):
        seen.append((step, optimizer.job.digest()))
        model(torch.randn(4, 2)).sum().backward()  # It changes buffers, .grad and the generator.

    for _ in optimizer.job.slots(4, each_step=look):
        learn(model, optimizer)
    assert [*seen, (4, optimizer.job.digest())] == expected


def test_step_belongs_inside_the_loop_and_once(wrap):
    model, optimizer = wrap()
    with pytest.raises(UsageError, match="belongs inside a loop"):
        learn(model, optimizer)
    for _ in optimizer.job.slots(1):
        learn(model, optimizer)
        with pytest.raises(UsageError, match="twice for one slot"):
            optimizer.step()
    assert optimizer.job.step == 1


def test_a_slot_without_step_is_refused_and_given_again(wrap):
    _, optimizer = wrap()
    with pytest.raises(UsageError, match="without calling step"):
        list(optimizer.job.slots(1))
    assert list(itertools.islice(optimizer.job.slots(1), 1)) == [(0, 0)]


def plateau(optimizer):
    return optim.lr_scheduler.ReduceLROnPlateau(optimizer)


def scale_without_telling(optimizer):
    scaler = shardstep.GradScaler("cpu")
    for _ in optimizer.job.slots(1):
        scaler.scale(torch.ones(1))
        scaler.step(optimizer)


def change_the_scheduler(optimizer):
    for _ in range(2):
        list(optimizer.job.slots(0, scheduler=optim.lr_scheduler.StepLR(optimizer, 1)))


def edit_the_weights(optimizer):
    with torch.no_grad():
        optimizer.param_groups[0]["params"][0].add_(1)
    next(optimizer.job.slots(1))


MISUSES = {
    "needs a metric": lambda o: next(o.job.slots(1, scheduler=plateau(o))),
    "must be a shardstep.GradScaler": lambda o: next(
        o.job.slots(1, scaler=torch.amp.GradScaler("cpu"))
    ),
    "as scaler=": scale_without_telling,
    "the same scheduler": change_the_scheduler,
    "do not fill 3 batches of 4": lambda o: next(o.job.loader(range(11), 4, 1)),
    "average_gradients.. needs every rank": lambda o: o.average_gradients(),
    "push_weights.. needs every rank": lambda o: o.job.push_weights(),
    "0.weight": edit_the_weights,
    "editing optimizer.state needs every rank": lambda o: (setattr(o, "state", {}), o.step()),
}


@pytest.mark.filterwarnings("ignore:optimizer.state was edited")
@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(wrap, message):
    with pytest.raises(UsageError, match=message):
        MISUSES[message](wrap()[1])


def test_slots_are_for_synchronous_jobs(wrap):
    with pytest.raises(UsageError, match="this one is asynchronous"):
        next(wrap(slots=None, mode="async")[1].job.slots(1))
    with pytest.raises(UsageError, match="slots are for synchronous jobs"):
        wrap(name="async", mode="async")
    with pytest.raises(UsageError, match="slots is 0"):
        wrap(name="none", slots=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"slots": 2}, "number of slots"), ({"seed": 1}, "seed"), ({"slots": None}, "elastic")],
)
def test_a_worker_that_differs_is_turned_away_and_the_job_goes_on(wrap, settings, message):
    model, optimizer = wrap()
    with pytest.raises(shardstep.MismatchError, match=message):
        wrap(rank=1, world_size=2, **settings)
    for _ in optimizer.job.slots(2):
        learn(model, optimizer)
    assert optimizer.job.step == 2
