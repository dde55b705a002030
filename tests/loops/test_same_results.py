"""One script, with one result: fixed or elastic, whoever loads, and whatever dies when."""

import functools
import multiprocessing
import os
import signal

import pytest

from tests.elastic.forks import Forked
from tests.loops import training
from tests.loops.training import HELD_OUT, as_printed, printed_result, train, train_and_print
from tests.processes import wait_until

SLOTS = 3
both_kinds_of_data = pytest.mark.parametrize("stream", [False, True], ids=["indexed", "stream"])


@pytest.fixture(scope="module")
def expected(rank_groups):
    """By one elastic worker that nothing disturbs."""

    @functools.cache
    def result(stream):
        return as_printed(rank_groups[2].run(train_on_rank_0, stream)[0])

    return result


def train_on_rank_0(stream):
    return train(stream, slots=SLOTS) if os.environ["RANK"] == "0" else None


@both_kinds_of_data
def test_each_step_is_followed_once_and_each_sample_is_validated_once(expected, stream):
    journal = expected(stream)[2]
    assert [entry[:3] for entry in journal] == [[n, n // 4, n % 4 == 0] for n in range(1, 9)]
    assert [entry[3] for entry in journal] == pytest.approx([0.01 * 0.9**n for n in range(1, 9)])
    assert [bool(entry[5]) for entry in journal] == [entry[2] for entry in journal]
    for power in (1, 2):
        moment = sum(number**power for number in range(HELD_OUT)) / HELD_OUT
        assert journal[-1][5][f"moment {power}"] == pytest.approx(moment, rel=1e-12)


def train_fixed(stream, settings):
    multiprocessing.set_start_method("fork", force=True)
    return train(stream, **settings)


@both_kinds_of_data
@pytest.mark.parametrize("settings", [{}, {"num_workers": 1, "overlap": True}], ids=str)
def test_a_fixed_job_gives_what_an_elastic_one_does(rank_groups, expected, stream, settings):
    digest, average, journal = as_printed(rank_groups[SLOTS].run(train_fixed, stream, settings)[0])
    assert journal[-1][5] and [entry[:5] for entry in journal] == [
        entry[:5] for entry in expected(stream)[2]
    ]
    assert [digest, average] == expected(stream)[:2]
    # Ranks add up their own batches first.
    assert journal[-1][5] == pytest.approx(expected(stream)[2][-1][5], rel=1e-12)


@pytest.mark.parametrize("settings", [{"step_on": "workers"}, {"host_sums": "on"}], ids=str)
def test_a_job_that_sums_in_another_order_has_the_same_loop(rank_groups, expected, settings):
    settings = settings | {"ema_decay": None}
    journal = rank_groups[SLOTS].run(train_fixed, False, settings)[0][2]
    for ours, theirs in zip(journal, expected(False)[2], strict=True):
        assert ours[:4] == theirs[:4]
        assert ours[4] == pytest.approx(theirs[4], abs=1e-5)
        assert ours[5].keys() == theirs[5].keys() - {"average"}
    assert journal[-1][5]["moment 2"] == pytest.approx(theirs[5]["moment 2"], rel=1e-12)


@both_kinds_of_data
def test_workers_that_load_ahead_give_the_same_bits(cluster, expected, stream):
    settings = {"stream": stream, "slots": SLOTS, "seconds": 0.02}
    workers = [cluster.start(train_and_print, num_workers=n, **settings) for n in (2, 1, 0)]
    assert [printed_result(worker) for worker in workers] == [expected(stream)] * 3


def test_loader_workers_need_not_be_forks(cluster, expected):
    worker = cluster.start(
        train_and_print, "spawn", stream=True, epochs=1, num_workers=1, slots=SLOTS
    )
    assert printed_result(worker)[2] == expected(True)[2][:4]


def die_at(place, task, step):
    if (task, step) == place:
        os.kill(os.getpid(), signal.SIGKILL)


PLACES = [("slot", 2), ("after_step", 3), ("validation", 4), ("slot", 5), ("after_step", 8)]


@both_kinds_of_data
def test_an_elastic_job_goes_on_from_any_task(cluster, expected, stream):
    settings = {"stream": stream, "slots": SLOTS, "checkpoint_every": 2}
    for number, place in enumerate(PLACES):
        interrupt = functools.partial(die_at, place)
        victim = cluster.start(train_and_print, interrupt=interrupt, **settings)
        assert victim.wait() == -signal.SIGKILL, victim.output
        if number % 2 == 0:
            cluster.restart_server(number // 2 % 2)
    assert printed_result(cluster.start(train_and_print, **settings)) == expected(stream)


@both_kinds_of_data
def test_a_fixed_job_resumes_from_any_task(host, cluster, expected, stream):
    def run(interrupt):
        variables = {"SHARDSTEP_SERVERS": cluster.addresses, "WORLD_SIZE": SLOTS}
        return [
            Forked(
                host,
                train_and_print,
                variables=variables | {"RANK": rank},
                stream=stream,
                checkpoint_every=1,
                interrupt=interrupt if rank == 0 else None,
            )
            for rank in range(SLOTS)
        ]

    for place in [*PLACES[:3], ("after_step", 4), *PLACES[3:]]:
        ranks = run(functools.partial(die_at, place))
        assert [rank.wait() for rank in ranks] == [-signal.SIGKILL, 75, 75], ranks[1].output
    (digest, average, journal), *_ = map(printed_result, run(None))
    assert [digest, average] == expected(stream)[:2]
    assert [entry[:5] for entry in journal] == [entry[:5] for entry in expected(stream)[2]]
    assert journal[3][5] == pytest.approx(expected(stream)[2][3][5], rel=1e-12)


@both_kinds_of_data
@pytest.mark.parametrize("slots", [SLOTS, None], ids=["elastic", "fixed"])
def test_a_finished_job_that_is_given_more_epochs_goes_on(servers, request, stream, slots):
    def run(name, epochs):
        return train(stream, epochs, servers=servers, job=request.node.name + name, slots=slots)

    assert run("parts", 1) == run("parts", 1)
    assert run("parts", 2) == run("whole", 2)


def meet_in_the_last_validation(folder, task, step):
    print(task, step)
    if (task, step) == ("validation", 8):
        (folder / f"here-{os.getpid()}").touch()
        wait_until(lambda: len(list(folder.glob("here-*"))) == 2, "the other worker")


def test_the_workers_that_are_there_share_a_validation(cluster, tmp_path):
    settings = {
        "slots": SLOTS,
        "interrupt": functools.partial(meet_in_the_last_validation, tmp_path),
    }
    workers = [cluster.start(training.train, **settings) for _ in range(2)]
    shares = [worker.succeeds().count("validation 8\n") for worker in workers]
    assert sum(shares) == 5 and min(shares) > 0
    assert sum(worker.output.count("after_step 8\n") for worker in workers) == 1
