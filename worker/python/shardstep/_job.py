"""A worker's place in its job."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch import nn, optim
from torch.utils.data import default_collate

from . import _core, _state_codec
from ._errors import UsageError
from ._optimizer_state import UNSENT_EDIT, StateBridge


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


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
    ) -> None:
        self._worker_core = core
        self._optimizers = optimizers
        self._state = state
        self._registered: dict[str, Stateful] = {}
        self._scheduler: Any = None
        self._scaler: Any = None
        self._has_begun_slots = False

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
        """Steps done so far, restored and skipped ones included."""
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
        self._worker_core.checkpoint()

    def register_state(self, name: str, obj: Stateful) -> None:
        """Keeps this rank's ``obj.state_dict()`` in each checkpoint, and restores it now.

        The state that goes with a step is that at the next ``step()``, ``checkpoint()`` or
        ``close()``. It must be plain data: numbers, text, containers and tensors.
        """
        if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
            raise UsageError(
                f'"{name}" is a {type(obj).__name__}, which has no state_dict() and '
                "load_state_dict(). Wrap it in an object that has both."
            )
        if isinstance(getattr(obj, "job", None), Job) or any(obj is o for o in self._optimizers):
            raise UsageError(f'"{name}" is an optimizer, whose state is in checkpoints already.')
        if isinstance(obj, Iterable) and not isinstance(obj, nn.Module):
            warnings.warn(
                f'"{name}" gives data. Its state is taken at the next step(), when it has given '
                "one more batch, which a resumed run would skip. Place the data by job.step.",
                stacklevel=2,
            )
        # The garbage collector cannot see through the core, and a scheduler refers back to it.
        job = weakref.proxy(self)
        if name in self._registered:
            raise UsageError(f'a state named "{name}" is already registered.')
        self._registered[name] = obj
        try:
            self._worker_core.register_state(
                name,
                lambda: _state_codec.encode(job._registered[name].state_dict(), name),
                lambda state: job._registered[name].load_state_dict(
                    _state_codec.decode(state, name)
                ),
            )
        except BaseException:
            del self._registered[name]
            raise

    @property
    def staleness(self) -> dict[int, int]:
        """In an asynchronous job: how many of this worker's pushes have had each staleness."""
        return self._worker_core.staleness()

    @property
    def slot_count(self) -> int:
        """The gradients in a step."""
        return self._worker_core.slot_count

    def slot_seed(self, step: int, slot: int) -> int:
        """What an elastic job seeds the random generators with before that slot."""
        return self._worker_core.slot_seed(step, slot)

    def slots(
        self,
        total_steps: int,
        *,
        scheduler: Any = None,
        scaler: Any = None,
        each_step: Callable[[int], object] | None = None,
    ) -> Iterator[tuple[int, int]]:
        """The (step, slot) pairs that this worker is leased, until the job has done its steps.

        The body of the loop calls ``step()`` once. Before it, the weights, buffers, registered
        state and random generators are put as that slot needs them. After the loop the model has
        the final weights, and they are checkpointed. A change that the body makes after ``step()``
        would be undone, and raises UsageError.

        Args:
            total_steps: Of the job, restored ones included.
            scheduler: A learning-rate scheduler, which this steps once for each step.
            scaler: The ``shardstep.GradScaler`` that the loop uses.
            each_step: For logging and evaluation. It gets the step, with that step's weights in
                the model, on the worker that takes slot 0, and again if that slot is repeated.
        """
        end = self._worker_core.begin_slots(int(total_steps))
        yield from self._slots(end, scheduler=scheduler, scaler=scaler, each_step=each_step)

    def _slots(
        self, end: int, *, scheduler: Any = None, scaler: Any = None, each_step: Any = None
    ) -> Iterator[tuple[int, int]]:
        self._follow(scheduler, scaler)
        advance = None if scheduler is None and scaler is None else self._advance
        try:
            while (lease := self._worker_core.next_slot(end, advance)) is not None:
                if each_step is not None and lease[1] == 0:
                    each_step(lease[0])
                self._worker_core.begin_slot()
                yield lease
        finally:
            self._worker_core.leave_slots()

    def loader(
        self,
        dataset: Any,
        batch_size: int,
        steps: int,
        *,
        shuffle: bool = True,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        **keywords: Any,
    ) -> Iterator[Any]:
        """``slots(steps, **keywords)`` over a map-style dataset, giving each slot's batch.

        Each epoch is a new shuffle, and leaves out the examples that would not fill a last step.
        Running it again with the same ``steps``, as a loop over epochs does, takes that many more.
        """
        end = self._worker_core.begin_loader(int(steps), len(dataset), batch_size, shuffle)
        for step, slot in self._slots(end, **keywords):
            indices = self._worker_core.batch_indices(len(dataset), batch_size, shuffle, step, slot)
            several = getattr(dataset, "__getitems__", None)
            yield collate_fn(several(indices) if several else [dataset[i] for i in indices])

    def _follow(self, scheduler: Any, scaler: Any) -> None:
        if self._has_begun_slots:
            if (scheduler, scaler) != (self._scheduler, self._scaler):
                raise UsageError("give every slots() of a job the same scheduler and scaler.")
            return
        if isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
            raise UsageError("slots() cannot step a ReduceLROnPlateau, which needs a metric.")
        if scaler is not None and not hasattr(scaler, "_advance"):
            raise UsageError("the scaler of an elastic job must be a shardstep.GradScaler.")
        for name, state in (("slots.scheduler", scheduler), ("slots.scaler", scaler)):
            if state is not None:
                self.register_state(name, state)
        self._scheduler, self._scaler, self._has_begun_slots = scheduler, scaler, True

    def _advance(self, skipped: bool) -> None:
        if self._scheduler is not None:
            # Or it warns a worker that has just joined that the optimizer has never stepped.
            self._scheduler.optimizer._opt_called = True
            self._scheduler.step()
        if self._scaler is not None:
            self._scaler._advance(skipped)

    def __repr__(self) -> str:
        return f"<Job {self.name!r}: rank {self.rank} of {self.world_size}, step {self.step}>"
