"""Cuts a stream into steps, and finds a step again."""

import copy
import dataclasses
import hashlib
import itertools
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._errors import DataError, UsageError
from .generators import seed_generators

# Reading on is cheaper than load_state_dict() for most streams, which go back to a file's top.
_MOST_STEPS_TO_SKIP = 256


class Position(NamedTuple):
    """Where a step's samples begin."""

    step: int
    epoch: int = 0
    block: int = 0
    """The steps of this epoch before it."""
    state: Any = None
    """The stream's own word for the place. None at the start of an epoch, or if it has none."""
    mark: str = ""
    """A hash of some samples that follow, to tell whether that is true. Empty at a start."""


class Step(NamedTuple):
    position: Position
    samples: list[Any]
    following: Position


def _parts(value: Any, depth: int = 8) -> Iterator[bytes]:
    """Whatever of a sample is the same in every process."""
    if depth == 0:
        return
    if isinstance(value, torch.Tensor):
        yield repr(value.flatten()[:: value.numel() // 4096 + 1].tolist()).encode()
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item, depth - 1)
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":
        yield value.tobytes()
    elif dataclasses.is_dataclass(value):
        yield from _parts([getattr(value, f.name) for f in dataclasses.fields(value)], depth - 1)
    elif isinstance(value, os.PathLike):
        yield os.fsencode(value)
    else:
        public = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[:1] != "_"}
        yield from _parts(public, depth - 1)


def _digest(value: Any) -> str:
    return hashlib.blake2b(b"".join(_parts(value)), digest_size=8).hexdigest()


def _mark(samples: list[Any]) -> str:
    return _digest(samples[:1] + samples[-1:])


def other_samples(step: int) -> DataError:
    return DataError(
        f"the stream gives other samples for step {step} than it gave before, or gives another "
        "worker. It must give the same ones every time: seed its shuffle, and do not change its "
        "files or split it by rank."
    )


class StreamReader:
    """Reads each step's samples, and one step ahead to see whether the epoch goes on.

    An epoch's last step has what is left, if that gives every slot a sample. Otherwise the step
    before has it as well, so that none is left out and none is repeated.
    """

    def __init__(self, dataset: Any, batch_size: int, slots: int, seed: int) -> None:
        self._dataset = dataset
        self._size = batch_size * slots
        self._slots = slots
        self._seed = seed
        self._first_state = self._state_of(dataset)
        self._iterator: Iterator[Any] = iter(())
        self._step: Step | None = None
        # The samples at self._step.following, unless an epoch begins there.
        self._ahead: list[Any] = []

    def identify(self) -> str:
        """A hash of the first step's samples."""
        samples = self._begin_epoch(0)
        self.rewind()
        if _mark(samples) == _mark([]):
            raise UsageError(
                f"the stream's samples are of the type {type(samples[0]).__name__}, in which there "
                "are no numbers, text or tensors to check its position by. Yield each with "
                "something that tells it apart, such as its number."
            )
        return _digest(samples)

    def rewind(self) -> None:
        """Leaves the stream as it was given."""
        self._iterator, self._step = iter(()), None
        self._load(self._dataset, self._first_state)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(0)

    def read(self, step: int, known: Position) -> Step:
        """`known` is the position of that step, or of one before it."""
        current, self._step = self._step, None  # If the stream raises, the place is lost.
        if current is None or not known.step - _MOST_STEPS_TO_SKIP <= current.position.step <= step:
            current = self._take(known, self._restore(known))
        while current.position.step < step:
            position = current.following
            samples = self._ahead if position.block else self._begin_epoch(position.epoch)
            current = self._take(position, samples)
        self._step = current
        return current

    def _take(self, position: Position, samples: list[Any]) -> Step:
        step, epoch, block = position.step + 1, position.epoch, position.block + 1
        state = (self._state_of(self._dataset), self._state_of(self._iterator))
        self._ahead = self._read_block(epoch, block) if len(samples) == self._size else []
        if len(self._ahead) < self._slots:
            return Step(position, samples + self._ahead, Position(step, epoch + 1))
        saved = None if state == (None, None) else state
        return Step(position, samples, Position(step, epoch, block, saved, _mark(self._ahead)))

    def _restore(self, position: Position) -> list[Any]:
        if position.state is not None:
            self._open(position.epoch, *position.state)
            samples = self._read_block(position.epoch, position.block)
            if _mark(samples) == position.mark:
                return samples
            warnings.warn(
                "the stream's load_state_dict() does not bring it back to the same sample, as "
                "happens with a shuffle buffer. So it is read again from the start of the epoch.",
                stacklevel=1,
            )
        samples = self._begin_epoch(position.epoch)
        for block in range(1, position.block + 1):
            samples = self._read_block(position.epoch, block)
        if position.mark not in ("", _mark(samples)):
            raise other_samples(position.step)
        return samples

    def _begin_epoch(self, epoch: int) -> list[Any]:
        self._open(epoch, self._first_state, None)
        samples = self._read_block(epoch, 0)
        if len(samples) < self._slots:
            raise UsageError(
                f"the stream has {len(samples)} samples in epoch {epoch}, and each of a step's "
                f"{self._slots} slots needs one. It must start again at each iter(), or at the "
                "load_state_dict() of its first state."
            )
        return samples

    def _open(self, epoch: int, of_dataset: Any, of_iterator: Any) -> None:
        self._load(self._dataset, of_dataset)
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        self._seed_for(epoch, -1)
        self._iterator = iter(self._dataset)
        self._load(self._iterator, of_iterator)

    def _read_block(self, epoch: int, block: int) -> list[Any]:
        self._seed_for(epoch, block)
        return list(itertools.islice(self._iterator, self._size))

    def _seed_for(self, epoch: int, block: int) -> None:
        seed_generators(int(_digest(f"{self._seed} {epoch} {block}"), 16))

    @staticmethod
    def _state_of(holder: Any) -> Any:
        return copy.deepcopy(holder.state_dict()) if hasattr(holder, "state_dict") else None

    @staticmethod
    def _load(holder: Any, state: Any) -> None:
        if state is not None:
            holder.load_state_dict(copy.deepcopy(state))
