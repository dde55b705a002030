"""A worker's place in its job."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsFloat

from torch import Tensor, optim
from torch.utils.data import default_collate

from . import _core
from ._errors import UsageError
from ._loop.driver import Driver, Hooks, Schedule
from ._loop.indexed import IndexedBatches, IndexedSource
from ._loop.means import Mean, MeansByStep
from ._loop.prefetch import LoaderOptions
from ._loop.streams import StreamBatches, StreamPositions, is_stream
from ._loop.validation import Validation
from ._model_adapter import ModelAdapter
from ._optimizer_state import UNSENT_EDIT, StateBridge
from ._registered_state import RegisteredStates, Stateful


def rank() -> int:
    """This worker's rank: from RANK, else from Slurm's or Kubernetes' variables, else 0."""
    return _core.rank()


def world_size() -> int:
    """The number of workers: from WORLD_SIZE, else from Slurm's variables, else 1."""
    return _core.world_size()


class Job:
    """One worker's view of the job that it trains in. It is ``DistributedOptimizer.job``."""

    def __init__(
        self,
        core: _core.WorkerCore,
        optimizers: Sequence[optim.Optimizer],
        state: StateBridge | None,
        adapter: ModelAdapter,
    ) -> None:
        self._worker_core = core
        self._optimizers = optimizers
        self._state = state
        self._adapter = adapter
        self._registered = RegisteredStates(core)
        self._schedule: Schedule | None = None
        self._stream_positions: StreamPositions | None = None
        self._means = MeansByStep(core)

    @property
    def name(self) -> str:
        return self._worker_core.name

    @property
    def rank(self) -> int:
        return self._worker_core.rank

    @property
    def world_size(self) -> int:
        return self._worker_core.world_size

    @property
    def step_on(self) -> str:
        """Where the optimizer runs: "servers" or "workers"."""
        return self._worker_core.step_on

    @property
    def step(self) -> int:
        """Steps done so far, restored and skipped ones included.

        In a local job it is the job's clock, which jumps for a worker that has fallen behind.
        """
        return self._worker_core.step

    @property
    def resumed(self) -> bool:
        """Whether this run began from a checkpoint of an earlier one."""
        return self._worker_core.resumed

    @property
    def skipped(self) -> bool:
        """Whether the last step changed no parameter, because a gradient was not finite."""
        self._worker_core.finish_step()
        return self._worker_core.skipped

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last step's averaged gradient before clipping, if that step clipped."""
        self._worker_core.finish_step()
        return self._worker_core.grad_norm

    def digest(self) -> str:
        """A hash of this worker's parameters and buffers, to compare across workers."""
        return self._worker_core.digest()

    def join(self) -> None:
        """Says that this worker is out of data.

        It adds nothing to the others' steps, which still divide by the world size, and returns
        with the latest weights once every worker has joined.
        """
        self._worker_core.join()

    def push_weights(self) -> None:
        """Makes rank 0's parameters and buffers everybody's. Every rank calls it, between steps."""
        self._worker_core.push_weights()

    def checkpoint(self) -> None:
        """Returns once this step is durable on every server, or raises DataError.

        One rank alone may call it. With registered state it then waits for the others' next call.
        """
        if self._state is not None and self._state.is_edited():
            warnings.warn(UNSENT_EDIT, stacklevel=2)
        self._registered.note_data_positions()
        self._worker_core.checkpoint()

    def register_state(self, name: str, obj: Stateful) -> None:
        """Keeps this rank's ``obj.state_dict()`` in each checkpoint, and restores it now.

        The state that goes with a step is that at the next ``step()``, ``checkpoint()`` or
        ``close()``. It must be plain data: numbers, text, containers and tensors. Of a data
        loader, such as a ``StatefulDataLoader``, it is that at the end of the step.
        """
        if isinstance(getattr(obj, "job", None), Job) or any(obj is o for o in self._optimizers):
            raise UsageError(f'"{name}" is an optimizer, whose state is in checkpoints already.')
        self._registered.add(name, obj)

    @property
    def staleness(self) -> dict[int, int]:
        """In an asynchronous job: how many of this worker's pushes have had each staleness."""
        return self._worker_core.staleness()

    @property
    def slot_count(self) -> int:
        """The gradients in a step."""
        return self._worker_core.slot_count

    def slot_seed(self, step: int, slot: int) -> int:
        """What ``slots()`` seeds the random generators with before that slot."""
        return self._worker_core.slot_seed(step, slot)

    def mean(self, value: SupportsFloat, weight: SupportsFloat = 1, name: str = "") -> Mean:
        """Enters ``value`` in a weighted mean over all slots or ranks of this step.

        Call it before ``step()``, which carries it. In a validation the mean is over all batches.
        Values of one name go into one mean. One value for each batch may go without a name, and is
        then the "loss".
        """
        numbers = [each.detach() if isinstance(each, Tensor) else each for each in (value, weight)]
        self._worker_core.add_to_mean(float(numbers[0]), float(numbers[1]), name)
        return self._means.expect(name or "loss")

    @property
    def means(self) -> dict[str, float]:
        """Those of the last step that is done. In an elastic job, read them in ``after_step``."""
        return self._worker_core.means()

    @property
    def validation(self) -> dict[str, float]:
        """The means of that step's validation. Empty if it had none."""
        return self._worker_core.validation()

    @property
    def epoch(self) -> int:
        """The passes of ``loader()`` over its data that are done."""
        return self._worker_core.epoch()

    @property
    def epoch_ended(self) -> bool:
        """Whether the last step that is done was the last of an epoch."""
        return self._worker_core.epoch_ended()

    def slots(
        self,
        total_steps: int,
        *,
        scheduler: Any = None,
        scaler: Any = None,
        each_step: Callable[[int], object] | None = None,
        after_step: Callable[[int], object] | None = None,
        validation: Validation | None = None,
    ) -> Iterator[tuple[int, int]]:
        """The (step, slot) pairs that this worker computes, until the job has done its steps.

        The body of the loop calls ``step()`` once. Before it, the weights, buffers, registered
        state and random generators are put as that slot needs them. After the loop the model has
        the final weights, and they are checkpointed. In an elastic job, a change that the body
        makes after ``step()`` would be undone, and raises UsageError. In a fixed job a rank's slot
        is its rank.

        Args:
            total_steps: Of the job, restored ones included.
            scheduler: A learning-rate scheduler, which this steps once for each step.
            scaler: The ``shardstep.GradScaler`` that the loop uses.
            each_step: Gets the step, with that step's weights in the model, on the worker that
                takes slot 0 and before that slot. It runs again if the slot is repeated.
            after_step: The same after every step and its validation, the last included. It gets
                the number of steps done, and is the place to log ``means`` and ``validation``.
            validation: Work that the workers share between two steps.
        """
        plan = _core.LoopPlan()
        plan.length = int(total_steps)
        hooks = Hooks(each_step, after_step, validation)
        yield from self._driver(scheduler, scaler, hooks, LoaderOptions()).run(plan)

    def loader(
        self,
        dataset: Any,
        batch_size: int,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        shuffle: bool | None = None,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        num_workers: int = 0,
        prefetch_factor: int | None = None,
        pin_memory: bool = False,
        scheduler: Any = None,
        scaler: Any = None,
        each_step: Callable[[int], object] | None = None,
        after_step: Callable[[int], object] | None = None,
        validation: Validation | None = None,
    ) -> Iterator[Any]:
        """``slots()`` over a data set, giving each slot's batch. A resumed job keeps its place.

        Args:
            dataset: Each epoch of a map-style one leaves out the examples that would not fill a
                last step. A stream, such as an ``IterableDataset``, is read whole and in order by
                every worker, and its last batches are of another size so that nothing is left out.
            batch_size: Of one slot.
            steps, epochs: Where the loop ends, counted from the start of the job. Give one of them.
                Running it again with the same number, as a loop over epochs does, takes that many
                more.
            shuffle: Whether each epoch of a map-style data set has a new order. Default: True.
            collate_fn, num_workers, prefetch_factor, pin_memory: As for a ``DataLoader``. What the
                data set and ``collate_fn`` draw from the random generators does not depend on them.
        """
        length = steps if epochs is None else epochs
        if length is None or (steps is not None and epochs is not None):
            raise UsageError("give loader() either steps or epochs.")
        plan = _core.LoopPlan()
        plan.length, plan.counts_epochs = int(length), epochs is not None
        factor = 2 if prefetch_factor is None else prefetch_factor
        options = LoaderOptions(num_workers, factor, pin_memory)
        driver = self._driver(scheduler, scaler, Hooks(each_step, after_step, validation), options)
        core = self._worker_core
        if not is_stream(dataset):
            source = IndexedSource(dataset, collate_fn)
            shuffles = shuffle is None or bool(shuffle)
            yield from driver.run(plan, IndexedBatches(core, source, batch_size, shuffles))
            return
        if shuffle:
            raise UsageError("loader() cannot shuffle a stream. Have it shuffle itself, by a seed.")
        if self._stream_positions is None:
            self._stream_positions = StreamPositions()
            self.register_state("loader.stream", self._stream_positions)
        batches = StreamBatches(core, dataset, batch_size, collate_fn, self._stream_positions)
        yield from driver.run(plan, batches)

    def _driver(self, scheduler: Any, scaler: Any, hooks: Hooks, options: LoaderOptions) -> Driver:
        if self._schedule is None:
            schedule = Schedule(scheduler, scaler, self._worker_core.is_elastic)
            for name, state in (("slots.scheduler", scheduler), ("slots.scaler", scaler)):
                if state is not None:
                    self.register_state(name, state)
            if schedule.watches_body:
                self.register_state("slots.scheduler_is_stepped", schedule)
            self._schedule = schedule
        elif (scheduler, scaler) != (self._schedule.scheduler, self._schedule.scaler):
            raise UsageError("give every slots() of a job the same scheduler and scaler.")
        return Driver(self._worker_core, self._schedule, hooks, self._adapter.evaluating, options)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        self._means.resolve()
        yield
        self._means.after_step()
        self._registered.note_data_positions()

    def __repr__(self) -> str:
        return f"<Job {self.name!r}: rank {self.rank} of {self.world_size}, step {self.step}>"
