"""Contenders that start once, and then take turns to train while the others wait.

Workers are forks of one process that has imported torch, so a dozen contenders start in seconds.
"""

import contextlib
import ctypes
import multiprocessing
import os
import re
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.bench import report
from tests.bench.link_use import LinkUse
from tests.bench.network import Place
from tests.bench.race import CORES, MIB, PATIENCE, TUNED_MALLOC, TUNING, WORKERS, Result
from tests.elastic.forks import Forked
from tests.processes import BIN, Host, reserved_port

HERE = Place()
WARM_UP = 2
"""Steps before the first turn. DDP rebuilds its buckets in them."""
_MALLOPT = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3, "MALLOC_ARENA_MAX": -8}


@dataclass
class Contender:
    label: str
    train: Callable
    """As in contender.py."""
    workload: object
    servers: Sequence[Place] = ()
    """Where Shardstep's servers run. A peer has none."""
    variables: dict = field(default_factory=dict)
    tuned_malloc: bool = False
    serving_ranks: int = 0
    """Ranks after the workers, which do not train."""
    threads: int | None = None
    """For each process. By default the workers share the cores."""
    server_command: Sequence[str] = ()
    """What runs in place of shardstep-server. It gets its host's address."""
    steps_in_a_call: int = 1
    """For one whose steps differ: what it has measured is a whole period of so many."""


@dataclass
class Plan:
    """How the caller wants the benchmarks run."""

    rounds: int
    only: Sequence[str] = ()
    shows_link_use: bool = False

    def includes(self, label):
        return not self.only or any(part.lower() in label.lower() for part in self.only)


class Standings(dict):
    """Results by label."""

    def best(self, prefix):
        medians = [result.median for label, result in self.items() if label.startswith(prefix)]
        return min(medians, default=None)

    def compare(self, workload, ours, peer, theirs, target=None):
        """`ours` and `theirs` each stand for the fastest whose label starts so, if any ran."""
        if (own := self.best(ours)) and (best := self.best(theirs)):
            report.speed(workload, peer, best / own, target)


def take_turns(plan, contenders, steps, workers=(HERE,) * WORKERS):
    """Prints a table, and returns the Standings."""
    chosen = [each for each in contenders if plan.includes(each.label)]
    with tempfile.TemporaryDirectory() as folder, Host(folder) as host:
        teams = [_Team(host, Path(folder), *each, workers) for each in enumerate(chosen)]
        # Only once all exist, as a fork changes every process's share of the pages in common.
        before = [team.memory() for team in teams]
        for team in teams:
            team.begin()
        standings = Standings({each.label: Result() for each in chosen})
        for _ in range(plan.rounds):
            for each, team, empty in zip(chosen, teams, before, strict=True):
                result, sent = standings[each.label], team.bytes_sent()
                is_shown = plan.shows_link_use and workers[0].namespace
                with team.link_use() if is_shown else contextlib.nullcontext():
                    result.seconds += [took / each.steps_in_a_call for took in team.turn(steps)]
                result.bytes_a_step = (
                    (team.bytes_sent() - sent) / (steps + 1) / each.steps_in_a_call
                )
                result.peak = max(result.peak, team.memory() - empty)
                result.server_peak = team.server_peak()
    report.table(
        ["", "Median ms a step", "Middle half", "MiB held"],
        [[label, *each.timing(), f"{each.peak / MIB:.0f}"] for label, each in standings.items()],
        samples={label: each.seconds for label, each in standings.items()},
    )
    return standings


def start_server(host, place, folder, variables, stand_in=()):
    """A server that is listening at its `address`."""
    command = (BIN / "shardstep-server", "--listen", f"{place.address}:0", "--data-dir", folder)
    if stand_in:
        command = (*stand_in, place.address)
    server = host.start(*place.prefix(), *command, **variables)
    server.address = server.expect(r"listening on (\S+)\n")[1]
    return server


class _Team:
    """One contender's processes."""

    def __init__(self, host, folder, number, contender, workers):
        self._label = contender.label
        self._server_command = contender.server_command
        self._processes = []
        variables = {"MASTER_ADDR": workers[0].address}
        # A namespace has only our processes, and they never pick a port this low by themselves.
        port = 29500 + number if workers[0].namespace else host.enter_context(reserved_port())
        if contender.servers:
            variables |= TUNING | contender.variables
            if contender.servers[0].namespace:
                variables["SHARDSTEP_TOKEN"] = secrets.token_hex(32)
            variables["SHARDSTEP_SERVERS"] = ",".join(
                self._start_server(host, place, folder / f"{number}-{shard}", variables)
                for shard, place in enumerate(contender.servers)
            )
        self._servers = list(self._processes)
        places = [*workers, *[HERE] * contender.serving_ranks]
        variables |= {"MASTER_PORT": port, "WORLD_SIZE": len(places)}
        threads = contender.threads or max(1, CORES // len(workers))
        self._pipes = []
        for rank, place in enumerate(places):
            ours, theirs = multiprocessing.Pipe()
            self._pipes.append(host.enter_context(ours))
            own = dict.fromkeys(("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), place.interface)
            own |= variables | {"RANK": rank}
            with theirs:
                self._processes.append(
                    Forked(host, _work, theirs, contender, place, threads, variables=own)
                )
        self._workers = self._pipes[: len(workers)]
        self._first_worker, self._interface = self._processes[-len(places)], workers[0].interface
        self._answers(self._pipes)

    def _start_server(self, *where):
        self._processes.append(start_server(*where, self._server_command))
        return self._processes[-1].address

    def bytes_sent(self):
        """By the first worker's host."""
        devices = Path(f"/proc/{self._first_worker.pid}/net/dev").read_text()
        counters = re.search(rf"{self._interface}:(.*)", devices)[1].split()
        return int(counters[8])

    def begin(self):
        self._tell(self._pipes, "begin")
        self._answers(self._workers)

    def turn(self, steps):
        """The seconds of each step, averaged over the workers."""
        self._tell(self._workers, steps)
        return list(map(statistics.mean, zip(*self._answers(self._workers), strict=True)))

    def link_use(self):
        return LinkUse(self._label, [each.pid for each in self._processes[-len(self._workers) :]])

    def memory(self):
        """Bytes that no file backs. A page that several processes map counts once in all."""
        text = "".join(Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in self._processes)
        return 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem): +(\d+)", text, re.MULTILINE)))

    def server_peak(self):
        """The sum of the servers' peak resident bytes."""
        return sum(server.memory("VmHWM") for server in self._servers)

    def _tell(self, pipes, message):
        for pipe in pipes:
            with contextlib.suppress(BrokenPipeError):  # _answers() will say why.
                pipe.send(message)

    def _answers(self, pipes):
        deadline = time.monotonic() + PATIENCE
        answers = []
        for pipe in pipes:
            while not pipe.poll(1):
                if not all(process.running() for process in self._processes):
                    self._fail("lost a process")
                if time.monotonic() > deadline:
                    self._fail(f"gave no answer in {PATIENCE} s")
            try:
                answers.append(pipe.recv())
            except (EOFError, ConnectionResetError):
                self._fail("lost a worker")
        return answers

    def _fail(self, what):
        for process in self._processes:
            process.kill()
            process.wait()
        output = "\n".join(process.output for process in self._processes)
        raise RuntimeError(f'"{self._label}" {what}. Its processes said:\n{output}') from None


# A failing worker's pipe must outlive its traceback, or it would be killed before printing it.
_open_pipes = []


def _work(pipe, contender, place, threads):
    def measure(step, settle=lambda: None):
        torch.manual_seed(1 + int(os.environ["RANK"]))
        for _ in range(WARM_UP):
            step()
        seconds = []
        while True:
            settle()
            pipe.send(seconds)
            steps = pipe.recv()
            step()  # Lines the workers up, warms the caches, and fills any pipeline.
            seconds = []
            for _ in range(steps):
                began = time.perf_counter()
                step()
                seconds.append(time.perf_counter() - began)

    _open_pipes.append(pipe)
    place.enter()
    torch.set_num_threads(threads)
    if contender.tuned_malloc:  # glibc read its variables before the fork.
        for name, value in TUNED_MALLOC.items():
            assert ctypes.CDLL(None).mallopt(_MALLOPT[name], value) == 1, name
    pipe.send("started")
    pipe.recv()
    contender.train(contender.workload, measure)
