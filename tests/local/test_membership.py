"""Workers that are slow, late, new or lost."""

import re

import pytest
import torch

import shardstep
from tests.local.walker import Walker, together
from tests.processes import tool, wait_until


@pytest.fixture
def server(host):
    return host.server()


def until_it_waits_for(server, words):
    wait_until(
        lambda: words in str(tool("status", "--servers", server.address, program="shardstep")),
        words,
    )


def test_a_first_round_waits_for_the_workers_that_were_launched(host, server):
    first = Walker(host, server.address, 0, 1, world_size=2)
    finish = first.begin(first.walk, 4)
    until_it_waits_for(server, "only 1 of the 2 workers that were launched have arrived")
    second = Walker(host, server.address, 1, 3)
    second.walk(4)
    finish()
    assert first.position == second.position == 8


def test_a_newcomer_starts_from_the_global_weights_and_counts_for_the_work_it_did(host, server):
    old = Walker(host, server.address, 0, 1, local_steps=1000)
    old.walk(1000)
    new = Walker(host, server.address, 1, 1000, local_steps=1000)
    assert (new.position, new.job.step) == (1000, 1000)
    finish = old.begin(old.walk, 1000)
    until_it_waits_for(server, 'worker "w1" is alive and has not reached step 2000 yet')
    steps = 0
    while new.job.step < 2000:
        new.walk(1)
        steps += 1
    finish()
    assert steps < 1000
    mean = (1000 * 1000 + steps * steps * 1000) / (1000 + steps)
    assert old.position == new.position == pytest.approx(1000 + mean, rel=1e-6)


def test_a_slow_worker_is_hurried_halfway_through_the_grace(host, server):
    fast, slow = (Walker(host, server.address, rank, grace=6, local_steps=10**4) for rank in (0, 1))
    finish = fast.begin(fast.walk, 10**4)
    until_it_waits_for(server, 'worker "w1" is alive')
    steps = []
    wait_until(lambda: steps.append(slow.walk(1)) or slow.job.step == 10**4, "the hurry")
    finish()
    assert 1 < len(steps) < 10**4
    mean = (10**8 + len(steps) ** 2) / (10**4 + len(steps))
    assert fast.position == slow.position == pytest.approx(mean, rel=1e-6)


@pytest.mark.parametrize("wire", ["fp32", "int4"])
@pytest.mark.parametrize("rounds", [1, 3])
def test_a_late_push_is_dropped_and_its_worker_starts_again(host, server, capfd, rounds, wire):
    prompt, late = (
        Walker(host, server.address, r, s, grace=1, wire=wire) for r, s in ((0, 7), (1, 7e6))
    )
    late.walk(3)
    prompt.walk(4 * rounds)
    server.expect('worker "w1" has not finished a step in time, so the round of step 4 goes on')
    assert server.output.count("in time") == 1  # No later round waited for it.
    late.walk(1)
    assert (late.position, late.job.step) == (28 * rounds, 4 * rounds)
    assert "was too late for a round" in capfd.readouterr().err
    together([prompt, late], lambda each: each.optimizer.close())
    assert prompt.position == late.position == 28 * rounds


def test_a_round_does_not_wait_for_a_lost_worker(host, server):
    one, other = (Walker(host, server.address, rank, rank + 1) for rank in (0, 1))
    other.walk(3)
    finish = one.begin(one.walk, 8)
    until_it_waits_for(server, 'worker "w1" is alive')
    other.die()
    finish()
    assert one.position == 8


def test_a_worker_that_is_out_of_data_hurries_nobody_and_ends_with_the_last_weights(host, server):
    short, long = (Walker(host, server.address, rank, 1, grace=0.2) for rank in (0, 1))
    short.walk(2)
    finish = short.begin(short.optimizer.close)
    until_it_waits_for(server, 'worker "w1" is alive and has not reached step 4')
    long.walk(8)
    until_it_waits_for(server, 'worker "w1" is alive and has not called close() yet')
    long.optimizer.close()
    finish()
    assert short.position == long.position == pytest.approx((2 * 2 + 4 * 4) / 6 + 4)
    assert short.job.step == long.job.step == 8


def test_weights_that_are_not_finite_never_reach_the_servers(host, server):
    sound, broken = (
        Walker(host, server.address, r, s, wire="int4") for r, s in ((0, 7), (1, torch.inf))
    )
    with pytest.raises(shardstep.DataError, match='at step 4, "0" is not finite on worker "w1"'):
        broken.walk(4)
    broken.die()
    sound.walk(4)
    assert sound.position == 28


def test_a_worker_too_many_is_turned_away(host, server):
    walkers = [Walker(host, server.address, rank, slots=2) for rank in (0, 1)]
    with pytest.raises(shardstep.UnavailableError, match=r'no room for worker "w2".*slots='):
        Walker(host, server.address, 2, slots=2)
    together(walkers, lambda each: each.walk(4))
    assert walkers[0].position == 4


@pytest.mark.parametrize(
    "setting", [{"local_steps": 8}, {"outer_lr": 0.5}, {"wire": "int8"}, {"grace": 5}]
)
def test_a_worker_with_other_settings_is_turned_away(host, server, setting):
    first = Walker(host, server.address)
    with pytest.raises(shardstep.MismatchError, match=re.escape(f"{next(iter(setting))} is")):
        Walker(host, server.address, 1, **setting)
    first.walk(4)
    assert first.position == 4
