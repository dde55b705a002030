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
    """Returns this worker's rank. It works before any optimizer exists.

    The rank comes from RANK, SLURM_PROCID or JOB_COMPLETION_INDEX, and is 0 if none is set.
    """
    return _core.rank()


def world_size() -> int:
    """Returns the number of workers. It works before any optimizer exists.

    The number comes from WORLD_SIZE, SLURM_STEP_NUM_TASKS or SLURM_NTASKS, and is 1 if none is set.
    """
    return _core.world_size()


class Job:
    """One worker's view of the job that it trains in. Get it as ``optimizer.job``."""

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
        """The job's name. It is "JOB/NAME" if the optimizer was given a ``name``."""
        return self._worker_core.name

    @property
    def rank(self) -> int:
        """This worker's rank, from 0."""
        return self._worker_core.rank

    @property
    def world_size(self) -> int:
        """The number of ranks. It does not follow workers that come and go."""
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
        """Returns a hash of this worker's parameters and buffers, to compare across workers.

        Tables and remote modules are not in it.
        """
        return self._worker_core.digest()

    def join(self) -> None:
        """Says that this worker is out of data, and waits until every worker has said so.

        Meanwhile it adds nothing to the others' steps, which still divide by the world size. It
        returns with the latest weights in the model.
        """
        self._worker_core.join()

    def push_weights(self) -> None:
        """Gives rank 0's parameters and buffers to the servers and to every other rank.

        Every rank calls it, between steps, after the script has loaded or edited the weights.

        Raises:
            UsageError: The job is elastic, asynchronous or local.
        """
        self._worker_core.push_weights()

    def checkpoint(self) -> None:
        """Takes a checkpoint, and returns once this step is durable on every server.

        One rank alone may call it. With registered state it then waits for the others' next call.

        Raises:
            DataError: A server cannot write the checkpoint.
        """
        if self._state is not None and self._state.is_edited():
            warnings.warn(UNSENT_EDIT, stacklevel=2)
        self._registered.note_data_positions()
        self._worker_core.checkpoint()

    def register_state(self, name: str, obj: Stateful) -> None:
        """Keeps this rank's ``obj.state_dict()`` in each checkpoint.

        If the job has resumed, this call also loads the saved state into ``obj``. A checkpoint of a
        step has the state as it was at the next ``step()``, ``checkpoint()`` or ``close()``. For a
        data loader, such as a ``StatefulDataLoader``, it has the state at the end of the step.

        Args:
            name: The state's name in checkpoints, unique in the job.
            obj: Has ``state_dict()`` and ``load_state_dict()``, as a scheduler does. The state must
                be plain data: numbers, text, containers and tensors.
        """
        if isinstance(getattr(obj, "job", None), Job) or any(obj is o for o in self._optimizers):
            raise UsageError(f'"{name}" is an optimizer, whose state is in checkpoints already.')
        self._registered.add(name, obj)

    @property
    def staleness(self) -> dict[int, int]:
        """In an asynchronous job: how many of this worker's updates have had each staleness.

        An update's staleness is the number of others that came after its read of the weights.
        """
        return self._worker_core.staleness()

    @property
    def slot_count(self) -> int:
        """The number of gradients in a step: ``slots``, or in a fixed job the world size."""
        return self._worker_core.slot_count

    def slot_seed(self, step: int, slot: int) -> int:
        """Returns what the loops seed the random generators with before that slot of that step."""
        return self._worker_core.slot_seed(step, slot)

    def mean(self, value: SupportsFloat, weight: SupportsFloat = 1, name: str = "") -> Mean:
        """Enters ``value`` in a weighted mean over all slots or ranks of this step.

        Call it before ``step()``, which carries the value at no further round trip. One rank alone
        may call it. In a validation the mean is over all batches.

        Args:
            value: A number, or a tensor with one element.
            weight: How much the value counts, such as the size of the batch.
            name: Values of one name go into one mean. One value for each batch may go without a
                name, and is then the "loss".

        Returns:
            A [`Mean`][], which in a fixed job has its value once ``step()`` has returned.
        """
        numbers = [each.detach() if isinstance(each, Tensor) else each for each in (value, weight)]
        self._worker_core.add_to_mean(float(numbers[0]), float(numbers[1]), name)
        return self._means.expect(name or "loss")

    @property
    def means(self) -> dict[str, float]:
        """The results of ``mean()`` for the last finished step, by name.

        In an elastic job, read them in the loop's ``after_step`` hook.
        """
        return self._worker_core.means()

    @property
    def validation(self) -> dict[str, float]:
        """The means of the last finished step's validation, by name. Empty if it had none."""
        return self._worker_core.validation()

    @property
    def epoch(self) -> int:
        """The number of passes that ``loader()`` has finished over its data."""
        return self._worker_core.epoch()

    @property
    def epoch_ended(self) -> bool:
        """Whether the last finished step was the last of an epoch."""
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
        """Yields the (step, slot) pairs that this worker computes, until the job's last step.

        A slot is one of the gradients that make a step. This loop is for elastic and fixed jobs; in
        a fixed job a rank's slot is its rank.

        The body of the loop calls ``step()`` once. Before the body, the weights, buffers,
        registered state and random generators are set as that slot needs them. After the loop the
        model has the final weights, and they are checkpointed.

        Args:
            total_steps: The step at which the loop ends. Restored steps count.
            scheduler: A learning-rate scheduler other than ``ReduceLROnPlateau``. The loop steps it
                once for each step, and keeps it in checkpoints.
            scaler: The ``shardstep.GradScaler`` that the body uses. It is kept in checkpoints.
            each_step: Is called with the step's number before every step, with that step's weights
                in the model, on the worker that takes slot 0. It runs again if that slot is
                repeated.
            after_step: Is called with the number of steps done, on one worker, after every step and
                its validation, the last included. Log ``means`` and ``validation`` here.
            validation: A [`Validation`][], which the workers share between two steps.

        Raises:
            UsageError: In an elastic job, the body changed a hyperparameter, a buffer or registered
                state after ``step()``. The next slot would undo that change.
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
        """Yields the batches that this worker trains on. A resumed job keeps its place in the data.

        It is [`slots`][] over a data set, with one batch for each slot, and the same rules hold.

        Args:
            dataset: A map-style data set or a stream. Each epoch of a map-style one leaves out the
                examples that would not fill a last step. A stream, such as an ``IterableDataset``,
                is read whole and in order by every worker, and its last batches are of another size
                so that nothing is left out.
            batch_size: The examples in one slot. A step has ``slot_count`` times as many.
            steps: The step at which the loop ends, counted from the start of the job. Running the
                loader again with the same number, as a loop over epochs does, takes that many more.
            epochs: Ends the loop after this many epochs, counted as ``steps`` is. Give exactly one
                of the two.
            shuffle: Whether each epoch of a map-style data set has a new order. Default: True. A
                stream must shuffle itself.
            collate_fn: Makes a batch from a list of examples, as for a ``DataLoader``.
            num_workers: The processes that load ahead. What the data set and ``collate_fn`` draw
                from the random generators does not depend on how batches are loaded.
            prefetch_factor: How many batches each of those processes loads ahead. Default: 2.
            pin_memory: Whether batches are put in pinned memory, as for a ``DataLoader``.
            scheduler: As for ``slots()``.
            scaler: As for ``slots()``.
            each_step: As for ``slots()``.
            after_step: As for ``slots()``.
            validation: As for ``slots()``.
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
