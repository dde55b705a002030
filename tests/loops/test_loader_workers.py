"""loader() with processes that load ahead."""

import multiprocessing
import os
import signal
import sys
import time
from typing import NamedTuple

import psutil
import pytest
import torch

import shardstep
from shardstep import UsageError
from tests.loops.training import Augmented, batches, make_model
from tests.processes import wait_until


class WhoLoads:
    """Gives the id of the process, and notes each load in a file."""

    def __init__(self, log, seconds=0.0, bad=None):
        self.log, self.seconds, self.bad = log, seconds, bad

    def __len__(self):
        return 1000

    def __getitem__(self, number):
        with open(self.log, "a") as file:
            file.write(f"{number}\n")
        time.sleep(self.seconds)
        if number == self.bad:
            raise KeyError(f"no sample {number}")
        return os.getpid()


def test_all_but_the_first_batch_are_loaded_elsewhere_and_once(wrap, tmp_path):
    before = set(multiprocessing.active_children())
    taken = batches(wrap()[1], WhoLoads(tmp_path / "log"), 1, 5, shuffle=False, num_workers=2)
    assert [pid == os.getpid() for (pid,) in taken] == [True] + [False] * 14
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == [*range(15)]
    wait_until(lambda: set(multiprocessing.active_children()) <= before, "the loaders to end")


def test_the_body_goes_on_with_the_generators_as_loading_left_them(wrap):
    def draws(num_workers):
        optimizer, drawn = wrap(name=str(num_workers))[1], []
        for _, inputs in optimizer.job.loader(Augmented(30), 2, 3, num_workers=num_workers):
            drawn += [inputs.tolist(), Augmented(1)[0][1].tolist()]
            optimizer.step()
        return drawn

    assert draws(2) == draws(0)


def test_the_data_sets_error_is_raised_only_if_its_batch_is_wanted(wrap, tmp_path):
    optimizer, data = wrap()[1], WhoLoads(tmp_path / "log", bad=4)
    for number, _ in enumerate(optimizer.job.loader(data, 1, 9, shuffle=False, num_workers=2)):
        optimizer.step()
        if number == 3:
            break
    with pytest.raises(KeyError, match="no sample 4"):
        batches(optimizer, data, 1, 9, shuffle=False, num_workers=2)


class Pinnable(NamedTuple):
    is_pinned: bool = False

    def pin_memory(self):
        return Pinnable(True)


class Pair(NamedTuple):
    first: object
    second: object


def test_pin_memory_reaches_into_containers(wrap, monkeypatch):
    def collate(_):
        return {"nested": [Pair(Pinnable(), "text"), (Pinnable(),)]}

    optimizer = wrap()[1]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    batch = next(optimizer.job.loader(range(9), 1, 1, collate_fn=collate, pin_memory=True))
    assert batch == {"nested": [Pair(Pinnable(True), "text"), (Pinnable(True),)]}
    assert batch["nested"][0].first.is_pinned


def test_the_death_of_a_loader_is_named(wrap, tmp_path):
    optimizer = wrap()[1]
    with pytest.raises(RuntimeError, match=r"a process of loader\(\) has died"):
        for pid in optimizer.job.loader(WhoLoads(tmp_path / "log"), 1, 10**6, num_workers=1):
            if pid != os.getpid() and psutil.pid_exists(int(pid)):
                os.kill(int(pid), signal.SIGKILL)
            optimizer.step()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"steps": 1, "num_workers": -1}, "num_workers is -1"),
        ({"steps": 1, "prefetch_factor": 0}, "prefetch_factor is 0"),
        ({}, "either steps or epochs"),
        ({"steps": 1, "epochs": 1}, "either steps or epochs"),
    ],
)
def test_a_bad_argument_is_named(wrap, keywords, message):
    with pytest.raises(UsageError, match=message):
        batches(wrap()[1], range(9), 1, **keywords)


def load_slowly(log, steps, crew):
    multiprocessing.set_start_method("fork", force=True)
    model = make_model()
    stock = torch.optim.SGD(model.parameters())
    with shardstep.DistributedOptimizer(model, stock, slots=4) as optimizer:
        (log.parent / f"ready-{os.getpid()}").touch()
        wait_until(lambda: len(list(log.parent.glob("ready-*"))) >= crew, "the others")
        data = WhoLoads(log, 0.15)
        for pid in optimizer.job.loader(data, 1, steps, shuffle=False, num_workers=2):
            print("loaded", "here" if pid == os.getpid() else f"ahead by {int(pid)}")
            optimizer.step()


def test_several_workers_get_the_slots_that_they_have_loaded(cluster, tmp_path):
    workers = [cluster.start(load_slowly, tmp_path / "log", 30, 3) for _ in range(3)]
    # By chance it would be a third of the 120.
    assert sum(worker.succeeds().count("loaded ahead") for worker in workers) > 60


def leave_while_loading(log, is_held):
    multiprocessing.set_start_method("fork", force=True)
    model = make_model()
    stock = torch.optim.SGD(model.parameters())
    with shardstep.DistributedOptimizer(model, stock, slots=1) as optimizer:
        loader = optimizer.job.loader(WhoLoads(log, 0.5), 1, 100, num_workers=2)
        next(loader)
        optimizer.step()
        if not is_held:
            loader.close()
    sys.exit(3)  # Its traceback holds this frame, and so the loader.


@pytest.mark.parametrize("is_held", [False, True])
def test_a_worker_from_multiprocessing_exits_while_batches_are_loading(cluster, tmp_path, is_held):
    worker = cluster.start(leave_while_loading, tmp_path / "log", is_held)
    worker.fails(3)
    assert "Traceback" not in worker.output


def test_a_killed_workers_loaders_end_and_do_not_hide_its_death(cluster, tmp_path):
    worker = cluster.start(load_slowly, tmp_path / "log", 10**6, 1)
    worker.expect("loaded ahead")
    loaders = psutil.Process(worker.pid).children()
    worker.kill()
    cluster.servers[0].expect("disconnected")
    assert len(loaders) == 2
    wait_until(lambda: not any(map(is_alive, loaders)), "the loaders to end")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_sigterm_to_every_process_still_lets_the_worker_leave_in_order(cluster, tmp_path):
    worker = cluster.start(load_slowly, tmp_path / "log", 10**6, 1)
    worker.expect("loaded ahead")
    for loader in psutil.Process(worker.pid).children():
        worker.expect(f"by {loader.pid}\n")
        loader.terminate()
    enough = worker.output.count("loaded ahead") + 8
    wait_until(lambda: worker.output.count("loaded ahead") > enough, "more than it had loaded")
    worker.signal(signal.SIGTERM)
    worker.fails(-signal.SIGTERM, "leaves on SIGTERM")
