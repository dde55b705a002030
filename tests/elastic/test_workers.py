"""Workers that die, hang, leave, are slow or come late."""

import functools
import os
import signal
import sys
import time

import pytest

from tests.elastic import script
from tests.elastic.cluster import begun, result
from tests.processes import wait_until

STEPS = 8
PLACE = (3, 1)
NEVER = 3600
"""A timeout that no test outlasts, so whatever happens is not due to one."""
BAD_DATA = 65


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_an_error():
    raise KeyError("a bad batch")


def break_off():
    return "break"


def wait_for(path):
    wait_until(path.exists, path)


def exit_on_sigterm(path):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    print("handling SIGTERM")
    wait_for(path)


def test_with_no_worker_left_the_job_saves_and_waits(cluster, alone):
    assert cluster.start(script.stop_at, PLACE, die, STEPS).wait() == -signal.SIGKILL
    coordinator = cluster.servers[0]
    coordinator.expect("no worker is left, and the job waits for one")
    coordinator.expect("checkpoint of step 3 is durable")
    heir = cluster.start(script.train, STEPS)
    assert result(heir) == alone(STEPS)
    assert "enters the running job at step 3" in heir.output
    assert begun(heir)[0] == PLACE


def test_a_job_that_nobody_comes_back_to_goes_idle_and_resumes(cluster, alone):
    cluster.start(script.stop_at, PLACE, die, STEPS, timeout=2).wait()
    cluster.servers[0].expect("after 3 steps")
    heir = cluster.start(script.train, STEPS)
    assert result(heir) == alone(STEPS)
    assert begun(heir)[0] == (3, 0)


@pytest.mark.parametrize(
    ("how", "number", "code"),
    [
        (wait_for, signal.SIGKILL, -signal.SIGKILL),
        (wait_for, signal.SIGTERM, -signal.SIGTERM),
        (exit_on_sigterm, signal.SIGTERM, 143),
    ],
    ids=["SIGKILL", "SIGTERM", "handled SIGTERM"],
)
def test_only_the_slot_of_a_stopped_worker_is_repeated_and_at_once(
    cluster, alone, tmp_path, how, number, code
):
    stop = functools.partial(how, tmp_path / "never")
    victim = cluster.start(script.stop_at, PLACE, stop, STEPS, timeout=NEVER, grace=0)
    victim.expect("handling SIGTERM" if how is exit_on_sigterm else "reached the place")
    other = cluster.start(script.train, STEPS, timeout=NEVER)
    other.expect("began 3 3")
    victim.signal(number)
    assert victim.wait() == code, victim.output
    assert result(other) == alone(STEPS)
    assert begun(other)[:4] == [(3, 2), (3, 3), PLACE, (4, 0)]


def test_a_break_gives_the_slot_back_and_its_gradient_is_dropped(cluster, alone):
    worker = cluster.start(script.stop_at, PLACE, break_off, STEPS, timeout=NEVER)
    assert result(worker) == alone(STEPS)
    assert "reached the place" in worker.output


def test_a_worker_that_hangs_loses_its_slot_and_its_late_gradient_is_ignored(
    cluster, alone, tmp_path
):
    variant = "table"  # So that it also looks up rows of a step that is over.
    hang = functools.partial(wait_for, tmp_path / "wake")
    hung = cluster.start(script.stop_at, PLACE, hang, STEPS, timeout=2, variant=variant)
    hung.expect("reached the place")
    other_hang = functools.partial(wait_for, tmp_path / "go on")
    other = cluster.start(script.stop_at, (5, 1), other_hang, STEPS, timeout=2, variant=variant)
    other.expect("reached the place")
    cluster.servers[0].expect("has had slot 1 of step 3 for .*, so another worker takes it over")
    # Its gradient is 100 times too large, and comes while that slot of another step is open.
    (tmp_path / "wake").touch()
    assert result(hung) == alone(STEPS, variant)
    (tmp_path / "go on").touch()
    assert result(other) == alone(STEPS, variant)


def evaluate_until(path):
    def evaluate(step):
        if step == 2:
            print("evaluating")
            wait_for(path)

    worker = script.Script(timeout=1)
    for step, slot in worker.job.slots(4, each_step=evaluate):
        worker.compute(step, slot, 0)
    worker.optimizer.close()


def test_an_evaluation_may_outlast_the_timeout(cluster, tmp_path):
    first = cluster.start(evaluate_until, tmp_path / "done")
    first.expect("evaluating")
    second = cluster.start(evaluate_until, tmp_path / "done")
    second.expect("has waited .* has not finished slot 0")
    time.sleep(1.5)  # Nothing is to happen, so there is no condition to wait for.
    (tmp_path / "done").touch()
    assert "evaluating" not in second.succeeds()
    first.succeeds()


def test_a_fast_worker_takes_more_slots(cluster, alone, tmp_path):
    gate = tmp_path / "gate"
    slow, fast = (cluster.start(script.train, 4, "plain", delay, gate) for delay in (0.4, 0))
    for worker in (slow, fast):
        worker.expect("attached")
    gate.touch()
    assert result(slow, fast) == alone(4)
    assert len(begun(fast)) > len(begun(slow))


@pytest.mark.parametrize("how", [die, raise_an_error])
def test_a_slot_that_keeps_killing_its_workers_is_named(cluster, alone, how):
    for death in range(1, 6):
        worker = cluster.start(script.stop_at, PLACE, how, STEPS)
        assert worker.wait() != 0
        assert "reached the place" in worker.output
        wait_until(lambda n=death: len(cluster.logged("no worker is left")) == n, "the loss")
    last = cluster.start(script.stop_at, PLACE, how, STEPS)
    last.fails(BAD_DATA, "slot 1 of step 3 has killed 5 workers")
    assert result(cluster.start(script.train, STEPS)) == alone(STEPS)
