"""The batches of a stream, whose position is in the job's checkpoints."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from .. import _core
from .._errors import UsageError
from .generators import seed_generators
from .indexed import Collate
from .prefetch import LoaderOptions, Prefetcher
from .stream_reader import Position, StreamReader, other_samples


def is_stream(dataset: Any) -> bool:
    """Raises UsageError for what is neither a stream nor a map-style data set."""
    if isinstance(dataset, DataLoader):
        raise UsageError("a DataLoader was given for a data set. Give its .dataset.")
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if is_indexed and not isinstance(dataset, IterableDataset):
        return False
    can_restart = hasattr(dataset, "load_state_dict") or not isinstance(dataset, Iterator)
    if not (hasattr(dataset, "__iter__") and can_restart):
        raise UsageError(
            f"the data set is a {type(dataset).__name__}. It needs __len__() and __getitem__(), or "
            "an __iter__() that can be called again, as an IterableDataset has."
        )
    return True


class StreamPositions:
    """Registered state: where the step in hand begins, and the next. A checkpoint that is taken
    before the step or after it so has the right one."""

    def __init__(self) -> None:
        self._stream = ""
        self._positions: list[Position] = []

    def find(self, stream: str, step: int) -> Position:
        """A stream that the last step did not read begins at its start."""
        known = self._positions if stream == self._stream else []
        return next((each for each in known if each.step == step), Position(step))

    def keep(self, stream: str, *positions: Position) -> None:
        self._stream, self._positions = stream, list(positions)

    def state_dict(self) -> dict[str, Any]:
        return {"stream": self._stream, "positions": [list(each) for each in self._positions]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.keep(state["stream"], *(Position(*each) for each in state["positions"]))


class _Order(NamedTuple):
    seed: int
    step: int
    slot: int
    known: Position


@dataclass
class _StreamSource:
    reader: StreamReader
    collate: Collate
    slots: int
    # The step in hand, and its slots that have been given out.
    _step: int = -1
    _given: frozenset[int] = frozenset()

    def load(self, order: _Order) -> tuple[Any, Position, Position]:
        given = self._given if order.step == self._step else frozenset()
        if order.slot in given:  # collate_fn, or the script, may have changed its samples.
            self.reader.rewind()
        self._step, self._given = order.step, given | {order.slot}
        position, samples, following = self.reader.read(order.step, order.known)
        first, end = (len(samples) * slot // self.slots for slot in (order.slot, order.slot + 1))
        seed_generators(order.seed)
        return self.collate(samples[first:end]), position, following

    def __copy__(self) -> "_StreamSource":
        return _StreamSource(copy.copy(self.reader), self.collate, self.slots)


class StreamBatches:
    """Deals a stream's batches out to the slots in turn. Every worker reads all of it."""

    def __init__(
        self,
        core: _core.WorkerCore,
        dataset: Any,
        batch_size: int,
        collate: Collate,
        positions: StreamPositions,
    ) -> None:
        if batch_size < 1:
            raise UsageError(f"batch_size is {batch_size}, and it must be 1 or more.")
        self._core = core
        self._batch_size = batch_size
        self._positions = positions
        reader = StreamReader(dataset, batch_size, core.slot_count, core.slot_seed(0, 0))
        self._source = _StreamSource(reader, collate, core.slot_count)
        self._identity = reader.identify()

    def describe(self, plan: _core.LoopPlan) -> None:
        plan.batch_size, plan.stream = self._batch_size, self._identity

    def begin(self, end: int, options: LoaderOptions) -> Prefetcher:
        def order_for(number: int) -> _Order | None:
            step, slot = divmod(number, self._core.slot_count)
            order = _Order(self._core.slot_seed(step, slot), step, slot, self._known())
            return order if step < end else None

        return Prefetcher(self._source, order_for, options, self._core.slot_count)

    def _known(self) -> Position:
        return self._positions.find(self._identity, self._core.step)

    def take(self, loaded: tuple[Any, Position, Position]) -> Any:
        batch, position, following = loaded
        known = self._known()
        if (position.epoch, position.block, position.mark) != (
            known.epoch,
            known.block,
            known.mark,
        ):
            raise other_samples(known.step)
        self._positions.keep(self._identity, known, following)
        if following.block == 0:
            self._core.end_epoch_with(known.step)
        return batch

    def close(self) -> None:
        self._source.reader.rewind()
