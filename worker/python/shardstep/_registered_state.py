"""The objects whose state a script keeps in the job's checkpoints."""

import inspect
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from torch import nn, optim
from torch.utils.data import DataLoader, IterableDataset

from . import _core, _state_codec
from ._errors import UsageError


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def _overridden_arguments(scheduler: Stateful, stored: dict[str, Any]) -> list[str]:
    """A scheduler's state has its constructor's arguments, and so puts back the old ones."""
    now = scheduler.state_dict()
    return [
        f"{name} was {stored[name]} and is now {now[name]}"
        for name in inspect.signature(type(scheduler)).parameters
        if name != "last_epoch"
        and isinstance(now.get(name), int | float | str)
        and stored.get(name, now[name]) != now[name]
    ]


class RegisteredStates:
    def __init__(self, core: _core.WorkerCore) -> None:
        self._core = core
        self._objects: dict[str, Stateful] = {}
        self._loaded: set[str] = set()
        # Data loaders have gone one batch further when step() asks for their state.
        self._between_steps: dict[str, bytes] = {}

    def add(self, name: str, obj: Stateful) -> None:
        if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
            raise UsageError(
                f'"{name}" is a {type(obj).__name__}, which has no state_dict() and '
                "load_state_dict(). Wrap it in an object that has both."
            )
        if name in self._objects:
            raise UsageError(f'a state named "{name}" is already registered.')
        # The garbage collector cannot see through the core, and a scheduler refers back to it.
        states = weakref.proxy(self)
        self._objects[name] = obj
        try:
            self._core.register_state(
                name, lambda: states._save(name), lambda state: states._load(name, state)
            )
        except BaseException:
            del self._objects[name]
            raise
        if isinstance(obj, Iterable) and not isinstance(obj, nn.Module | Sequence | Mapping):
            self._follow_data(name)

    def _follow_data(self, name: str) -> None:
        if not self._core.is_fixed:
            catch = "This job keeps only one worker's state, so batches would be lost or repeated."
        elif isinstance(self._objects[name], DataLoader | IterableDataset | Iterator):
            self._between_steps[name] = self._encode(name)
            catch = (
                "If a run resumes just after an epoch's last batch, its first pass is empty, so "
                "end your loop by job.step and not by a count of passes."
            )
        else:
            catch = (
                "Its state is taken at the next step(), when it has given one more batch, which a "
                "resumed run would skip."
            )
        text = f'"{name}" gives data. {catch} job.loader() keeps its own place.'
        warnings.warn(text, stacklevel=4)

    def note_data_positions(self) -> None:
        """The script has used all the batches that it has taken."""
        for name in self._between_steps:
            self._between_steps[name] = self._encode(name)

    def _encode(self, name: str) -> bytes:
        return _state_codec.encode(self._objects[name].state_dict(), name)

    def _save(self, name: str) -> bytes:
        return self._between_steps.get(name) or self._encode(name)

    def _load(self, name: str, data: bytes) -> None:
        obj, state = self._objects[name], _state_codec.decode(data, name)
        if name not in self._loaded and isinstance(obj, optim.lr_scheduler.LRScheduler):
            self._loaded.add(name)
            if changes := _overridden_arguments(obj, state):
                warnings.warn(
                    f'job "{self._core.name}" goes on with the {type(obj).__name__} that it had, '
                    f"whose {'; '.join(changes)}. To start afresh, choose another job name, or "
                    "remove the job with `shardstep jobs delete`.",
                    stacklevel=1,
                )
        obj.load_state_dict(state)
