"""A process group's link to the servers, and the thread that completes its collectives."""

import atexit
import collections
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.utils.weak import WeakIdKeyDictionary

from . import _core
from ._errors import Error, UnavailableError, UsageError, as_runtime_error
from ._options import make_options
from ._work import CallOrder, Future, callback_order, number_for

_FIRST_REPORT_SECONDS = 10
_LATER_REPORT_SECONDS = 30
_FEWEST_QUANTIZED = 4096
_connections_made: collections.Counter[str] = collections.Counter()


class Transfer(NamedTuple):
    """One reduction on the servers. worker/core/collective/communicator.h explains the fields."""

    what: str
    members: Sequence[int]
    """Ranks of the connection. Empty for all."""
    input: Tensor | None = None
    output: Tensor | None = None
    nbytes: int = 0
    inputs: int = 1
    combiner: _core.Combiner = _core.Combiner.Concatenate
    dtype: str = "uint8"
    residual: Tensor | None = None


@dataclass
class _Call:
    what: str
    future: Future
    finish: Callable[[], Any]
    transfers_left: int


def _meet(store: Store, group: str, rank: int, size: int, timeout: float) -> str:
    """Waits for every rank, and returns a word that they share and no other process group has."""
    # A store may outlive its workers, and a script may make its process group more than once.
    _connections_made[group] += 1
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = PrefixStore(f"shardstep/{restarts}/{_connections_made[group]}", store)
    word = bytes(store.compare_set("word", "", uuid.uuid4().hex[:8])).decode()
    store.set(f"rank {rank}", "here")
    store.add("arrived", 1)
    began = time.monotonic()
    next_report = _FIRST_REPORT_SECONDS
    while store.add("arrived", 0) < size:
        waited = time.monotonic() - began
        if waited >= min(next_report, timeout):
            late = [str(each) for each in range(size) if not store.check([f"rank {each}"])]
            text = (
                f"rank {rank} has waited {waited:.0f} s for these ranks to make the process "
                f"group: {', '.join(late[:8])}{' and more' if late[8:] else ''}."
            )
            if waited >= timeout:
                raise UnavailableError(text)
            print(f"shardstep: {text}", file=sys.stderr)
            next_report += _LATER_REPORT_SECONDS
        time.sleep(min(0.001 + waited / 10, 0.5))
    return word


class Connection:
    """One job on the servers. The default group's subgroups share it."""

    def __init__(self, store: Store, group: str, rank: int, size: int, timeout: float) -> None:
        settings: dict[str, Any] = {"rank": rank, "world_size": size, "resume": "allow"}
        job, longest_silence = _core.job_and_timeout(make_options(settings))
        settings["job"] = f"{job}/process-group-{_meet(store, group, rank, size, timeout)}"
        settings["timeout"] = max(0.1, min(longest_silence, timeout))
        self._core = _core.Communicator(make_options(settings))
        self._rank = rank
        self._process = os.getpid()
        self._order = CallOrder()
        self._changed = threading.Condition()
        self._calls: dict[tuple[int, int], _Call] = {}
        self._ended_by: Error | None = None
        self._residuals: Any = WeakIdKeyDictionary()
        self._receiver = threading.Thread(target=self._receive, name="shardstep", daemon=True)
        self._receiver.start()
        atexit.register(self.close)

    def residual_for(self, tensor: Tensor) -> Tensor | None:
        """If a sum of `tensor` is to be quantised: where the rounding error is kept between sums.

        That is only for large sums during backward, as DDP's buckets are. A script's own, such as
        its metrics, stay exact. The error lives as long as the tensor's memory.
        """
        is_gradient = torch._C._current_graph_task_id() >= 0 and tensor.dtype == torch.float32
        if not (is_gradient and tensor.numel() >= _FEWEST_QUANTIZED and self._core.has_codec()):
            return None
        residuals = self._residuals.setdefault(tensor.untyped_storage(), {})
        place = (tensor.storage_offset(), tensor.numel())
        if place not in residuals:
            residuals[place] = torch.zeros(tensor.numel(), dtype=torch.float32, device="cpu")
        residual: Tensor = residuals[place]
        return residual

    def start(
        self,
        group: int,
        transfers: dict[int, Transfer],
        numbers: int,
        finish: Callable[[], Any],
        device: torch.device,
        timeout: float,
    ) -> Future:
        """Starts one collective call, whose future gets what `finish` returns.

        Every rank of `group` gives it the same count of `numbers`. `transfers` are those among them
        in which this rank takes part, in rising order.
        """
        if os.getpid() != self._process:
            raise UsageError("this process group was made in another process, before a fork.")
        order = callback_order() or self._order
        group = number_for(group, order.name) if order.name else group
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        what = next(iter(transfers.values())).what
        with self._changed:
            if self._ended_by is not None:
                raise self._error_for(what, self._ended_by)
            first = order.reserve(group, numbers)
            call = _Call(what, Future(number_for(group, first), device), finish, len(transfers))
            for number, transfer in transfers.items():
                self._calls[group, first + number] = call
                self._core.start((group, first + number), transfer, stream, timeout)
        return call.future

    def _receive(self) -> None:
        try:
            while (transfer := self._core.next_finished()) is not None:
                self._on_finished(transfer)
            self._fail_all(UsageError("the process group has been destroyed."))
        except Error as error:
            self._fail_all(error)

    def _on_finished(self, transfer: tuple[int, int]) -> None:
        with self._changed:
            call = self._calls.pop(transfer)
            call.transfers_left -= 1
            self._changed.notify_all()
        if call.transfers_left == 0:
            call.future.settle(call.finish)

    def _fail_all(self, cause: Error) -> None:
        with self._changed:
            self._ended_by = cause
            calls = {id(call): call for call in self._calls.values()}
            self._calls.clear()
            self._changed.notify_all()
        for call in calls.values():
            call.future.fail(self._error_for(call.what, cause))

    def _error_for(self, what: str, cause: Error) -> Error:
        return as_runtime_error(type(cause)(f"{what} failed on rank {self._rank}: {cause}"))

    def drain(self) -> None:
        """Returns when no collective is under way."""
        with self._changed:
            self._changed.wait_for(lambda: not self._calls)

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._process and self._receiver.is_alive():
            self._core.leave()
            self._receiver.join()
