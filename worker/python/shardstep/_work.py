"""The futures and Work objects that the backend's collectives return."""

import hashlib
import itertools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ._errors import UnavailableError, as_runtime_error


def number_for(*parts: object) -> int:
    """The same 64 bits in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


class CallOrder:
    """Numbers the collectives of one line of control, so that each meets its peers'.

    A future's callback has an order of its own. It runs whenever its future is done, which is no
    fixed place among the script's calls, and PowerSGD makes collectives there.
    """

    def __init__(self, name: int = 0) -> None:
        self.name = name
        self._next: dict[int, int] = {}

    def reserve(self, group: int, count: int) -> int:
        """The first of `count` sequence numbers."""
        first = self._next.get(group, 0)
        self._next[group] = first + count
        return first


class _Callback(threading.local):
    order: CallOrder | None = None


_callback = _Callback()


def callback_order() -> CallOrder | None:
    """That of the callback which this thread is running, if any."""
    return _callback.order


class _Failure(Exception):
    """The value of a future that has failed.

    C++ is not told of a Python future's exception, and DDP would take it for a bucket. It pickles
    the value to find the tensors in it, so that is where this one raises.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> NoReturn:
        raise self.error


class Future(torch.futures.Future[Any]):
    """Each callback runs on a thread of its own, and so may wait for further collectives."""

    def __init__(self, name: int, device: torch.device) -> None:
        super().__init__(devices=[device] if device.type == "cuda" else None)
        self._name = name
        self._device = device
        self._children = itertools.count()
        self.finished = threading.Event()
        self.error: Exception | None = None

    def settle(self, compute: Callable[[], Any]) -> None:
        """Takes what `compute` returns or raises."""
        try:
            result = compute()
        except Exception as error:
            self.fail(error)
        else:
            self.set_result(result)
            self.finished.set()

    def fail(self, error: Exception) -> None:
        self.error = error
        self.set_exception(_Failure(error))
        self.finished.set()

    def wait(self) -> Any:
        if not self.done():
            self.finished.wait()  # Unlike torch's wait, this one lets signals in.
        if self.error is not None:
            raise self.error
        return super().wait()

    def value(self) -> Any:
        return self.wait() if self.done() else super().value()

    def then(self, callback: Callable[[Any], Any]) -> "Future":
        child = Future(number_for(self._name, next(self._children)), self._device)

        def run() -> None:
            _callback.order = CallOrder(child._name)
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                if self.error is None:
                    self.wait()  # Puts this thread's stream behind the result.
            child.settle(lambda: callback(self))

        super().add_done_callback(lambda _: threading.Thread(target=run, daemon=True).start())
        return child

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self.then(callback)


class Work(dist.Work):
    def __init__(self, what: str, future: Future) -> None:
        super().__init__()
        self._what = what
        self._future = future
        self.source = -1
        """For recv(): the rank that sends."""

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if timeout and not self._future.finished.wait(timeout.total_seconds()):
            text = f"{self._what} has not finished after {timeout.total_seconds():g} s."
            raise as_runtime_error(UnavailableError(text))
        self._future.wait()
        return True

    def synchronize(self) -> None:
        self._future.wait()

    def get_future(self) -> Future:
        return self._future

    def result(self) -> Any:
        return self._future.wait()

    def is_completed(self) -> bool:
        return self._future.done()

    def is_success(self) -> bool:
        return self._future.error is None

    def exception(self) -> Exception | None:
        return self._future.error

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank
