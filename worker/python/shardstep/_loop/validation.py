"""Validation that the workers share."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch.utils.data import default_collate

from .. import _core
from .._errors import UsageError
from .indexed import Collate, IndexedSource
from .prefetch import LoaderOptions, Prefetcher
from .streams import is_stream


@dataclass(frozen=True)
class Validation:
    """A validation pass that the workers share, for ``job.loader()`` and ``job.slots()``.

    Each sample counts once, whichever worker evaluates it.

    Args:
        dataset: A map-style data set. Its last batch may be short.
        batch_size: The examples in one batch.
        evaluate: Is called with each batch, with the model in eval mode and gradients off. It
            passes its metrics to ``job.mean()``, and ``job.validation`` then has the means over all
            batches.
        every: Steps between validations. The default is the end of each epoch. A loop's last step
            is always validated.
        collate_fn: Makes a batch from a list of examples, as for a ``DataLoader``.
    """

    dataset: Any
    batch_size: int
    evaluate: Callable[[Any], object]
    _: KW_ONLY
    every: int | None = None
    collate_fn: Collate = default_collate

    def __post_init__(self) -> None:
        if is_stream(self.dataset):
            raise UsageError("a Validation cannot share out a stream. Read it into a list.")
        if len(self.dataset) == 0:
            raise UsageError("the data set of the Validation is empty.")
        for name, value in (("batch_size", self.batch_size), ("every", self.every)):
            if value is not None and value < 1:
                raise UsageError(f"the Validation's {name} is {value}, and it must be 1 or more.")


def batch_count(validation: Validation) -> int:
    return -(-len(validation.dataset) // validation.batch_size)


def validation_batches(
    validation: Validation, core: _core.WorkerCore, options: LoaderOptions
) -> Prefetcher:
    def order_for(number: int) -> tuple[int, list[int]] | None:
        first = number * validation.batch_size
        indices = range(first, min(first + validation.batch_size, len(validation.dataset)))
        return (core.validation_seed(number), list(indices)) if indices else None

    source = IndexedSource(validation.dataset, validation.collate_fn)
    return Prefetcher(source, order_for, options, batch_count(validation))
