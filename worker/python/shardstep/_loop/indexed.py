"""The batches of a map-style data set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _core
from .generators import seed_generators
from .prefetch import LoaderOptions, Prefetcher

Collate = Callable[[list[Any]], Any]


@dataclass
class IndexedSource:
    dataset: Any
    collate: Collate

    def load(self, order: tuple[int, Sequence[int]]) -> Any:
        seed, indices = order
        seed_generators(seed)
        several = getattr(self.dataset, "__getitems__", None)
        return self.collate(several(indices) if several else [self.dataset[i] for i in indices])


class IndexedBatches:
    """Each slot's batch, in the core's order."""

    def __init__(
        self, core: _core.WorkerCore, source: IndexedSource, batch_size: int, shuffle: bool
    ) -> None:
        self._core = core
        self._source = source
        self._cut = (len(source.dataset), batch_size, shuffle)

    def describe(self, plan: _core.LoopPlan) -> None:
        plan.examples, plan.batch_size, plan.shuffle = self._cut

    def begin(self, end: int, options: LoaderOptions) -> Prefetcher:
        def order_for(number: int) -> tuple[int, list[int]] | None:
            step, slot = divmod(number, self._core.slot_count)
            if step >= end:
                return None
            return self._core.slot_seed(step, slot), self._core.batch_indices(
                *self._cut, step, slot
            )

        return Prefetcher(self._source, order_for, options, self._core.slot_count)

    def take(self, loaded: Any) -> Any:
        return loaded

    def close(self) -> None:
        """A data set is left as it was."""
