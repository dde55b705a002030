"""Loads a worker's probable next batches in other processes."""

import copy
import time
from collections.abc import Callable, MutableMapping
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import UsageError
from .generators import restore_generators
from .loader_pool import Loaded, LoaderPool, Source, result_of


@dataclass(frozen=True)
class LoaderOptions:
    """As those of a DataLoader."""

    num_workers: int = 0
    prefetch_factor: int = 2
    pin_memory: bool = False

    def __post_init__(self) -> None:
        for name, least in (("num_workers", 0), ("prefetch_factor", 1)):
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise UsageError(f"{name} is {value!r}, and must be a whole number from {least}.")


def _pinned(batch: Any) -> Any:
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    if isinstance(batch, MutableMapping):
        pinned = copy.copy(batch)
        pinned.update({key: _pinned(value) for key, value in batch.items()})
        return pinned
    if isinstance(batch, tuple | list):
        return getattr(type(batch), "_make", type(batch))(map(_pinned, batch))
    return batch


class Prefetcher:
    """Gives numbered batches, with the same bits and the same generators wherever they were made.

    It does not use a DataLoader, which cannot be told that a guess was wrong, and in whose
    processes a stream splits itself up.
    """

    def __init__(
        self, source: Source, order_for: Callable[[int], Any], options: LoaderOptions, group: int
    ) -> None:
        """`order_for` gives None past the end. Numbers come out of order only within a `group`."""
        self._source = source
        self._order_for = order_for
        self._group = group
        self._depth = options.num_workers * options.prefetch_factor
        self._pins = options.pin_memory and torch.cuda.is_available()
        self._ahead: dict[int, Future[Loaded | None]] = {}
        self._highest = -1
        self._pool = None
        self.load_seconds: float | None = None
        """What the last batch took, or None if nothing is loaded ahead."""
        if options.num_workers > 0:
            self.load_seconds = 0.0
            self._pool = LoaderPool(copy.copy(source), options.num_workers)

    def get(self, number: int, position: int, stride: int) -> Any:
        """The next ones will probably be those that are `position` modulo `stride`."""
        if self._pool is None:
            return self._pin(self._source.load(self._order_for(number)))
        future = self._ahead.pop(number, None)
        is_in_group = number // self._group == self._highest // self._group
        self._highest = max(number, self._highest) if is_in_group else number
        first = self._highest + 1 + (position - self._highest - 1) % stride
        try:
            self._plan(self._pool, range(first, first + self._depth * stride, stride))
            loaded = None if future is None else result_of(future)
        except BrokenProcessPool as error:
            raise RuntimeError(
                "a process of loader() has died, perhaps for want of memory. With num_workers=0 "
                "any fault of the data set shows in this process."
            ) from error
        if loaded is None:
            return self._pin(self._load_here(number))
        self.load_seconds = loaded.seconds
        restore_generators(loaded.generators)
        return self._pin(loaded.batch)

    def _plan(self, pool: LoaderPool, numbers: range) -> None:
        for unwanted in [number for number in self._ahead if number not in numbers]:
            self._ahead.pop(unwanted).cancel()
        for number in numbers:
            if number not in self._ahead and (order := self._order_for(number)) is not None:
                self._ahead[number] = pool.submit(order)

    def _load_here(self, number: int) -> Any:
        began, threads = time.monotonic(), torch.get_num_threads()
        torch.set_num_threads(1)  # As in a loader process, since it can change the last bits.
        try:
            return self._source.load(self._order_for(number))
        finally:
            torch.set_num_threads(threads)
            self.load_seconds = time.monotonic() - began

    def _pin(self, batch: Any) -> Any:
        return _pinned(batch) if self._pins else batch

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
