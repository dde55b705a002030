"""The processes that load batches for a worker."""

import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, ProcessPoolExecutor, wait
from typing import Any, NamedTuple, Protocol

import torch

from .generators import save_generators

_SECONDS_BETWEEN_REPORTS = 30
_BEFORE_QUEUES_CLOSE = 20
"""An exit priority. multiprocessing closes its queues at 10."""


class Source(Protocol):
    """Makes batches in any process. A batch depends on nothing but its order."""

    def load(self, order: Any, /) -> Any: ...


class Loaded(NamedTuple):
    batch: Any
    generators: bytes
    """As loading has left them."""
    seconds: float


_source: Source
"""Of a loader process."""


def _follow_parent() -> None:
    """Ends a loader process with its worker, or at that one's SIGTERM, but at nobody else's.

    Its copies of the worker's sockets would keep the servers from seeing that the worker has died.
    And a worker that gets a scheduler's SIGTERM still needs its batch.
    """
    parent, launcher = multiprocessing.parent_process(), os.getppid()
    while parent is not None and parent.is_alive() and os.getppid() == launcher:
        received = signal.sigtimedwait([signal.SIGTERM], 0.1)
        if received is not None and received.si_pid == parent.pid:
            break
    os._exit(0)


def _begin_loading(source: Source) -> None:
    global _source
    _source = source
    torch.set_num_threads(1)
    # A thread that some import has started may not block it.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_follow_parent, daemon=True).start()


def _load_ahead(order: Any) -> Loaded | None:
    began = time.monotonic()
    try:
        batch = _source.load(order)
    except Exception:
        return None  # If the batch is wanted, the worker loads it itself, and so raises this.
    return Loaded(batch, save_generators(), time.monotonic() - began)


def _wait_aloud(futures: Collection[Future[Loaded | None]], what: str) -> None:
    began = time.monotonic()
    while wait(futures, _SECONDS_BETWEEN_REPORTS).not_done:
        waited = time.monotonic() - began
        print(f"shardstep: loader() has waited {waited:.0f} s for {what}.", file=sys.stderr)


def result_of(future: Future[Loaded | None]) -> Loaded | None:
    _wait_aloud([future], "a batch")
    return future.result()


class LoaderPool:
    """Ends in the background once it is closed, and at the latest as this process exits.

    A process that multiprocessing started, as by `mp.spawn`, closes its queues and then waits for
    its children. Loaders that have not been told to end by then never are, and it would hang.
    """

    def __init__(self, source: Source, size: int) -> None:
        self._executor = ProcessPoolExecutor(size, initializer=_begin_loading, initargs=(source,))
        self._unfinished: list[Future[Loaded | None]] = []
        self._closed = threading.Event()
        self._closer = threading.Thread(target=self._end_once_closed, daemon=True)
        self._at_exit = multiprocessing.util.Finalize(
            None, self._close_and_wait, exitpriority=_BEFORE_QUEUES_CLOSE
        )
        self._closer.start()

    def submit(self, order: Any) -> Future[Loaded | None]:
        future = self._executor.submit(_load_ahead, order)
        self._unfinished = [each for each in self._unfinished if not each.done()] + [future]
        return future

    def close(self) -> None:
        self._closed.set()

    def _end_once_closed(self) -> None:
        self._closed.wait()
        begun = [future for future in self._unfinished if not future.cancel()]
        _wait_aloud(begun, "its processes to finish their batches and end")
        self._executor.shutdown(cancel_futures=True)
        self._at_exit.cancel()

    def _close_and_wait(self) -> None:
        self.close()
        self._closer.join()
