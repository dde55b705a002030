"""Runs the tasks that the core gives a loop, and yields those that are for its body."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import optim

from .. import _core, _state_codec
from .._errors import UsageError
from .indexed import IndexedBatches
from .prefetch import LoaderOptions, Prefetcher
from .streams import StreamBatches
from .validation import Validation, batch_count, validation_batches


@dataclass(frozen=True)
class Hooks:
    each_step: Callable[[int], object] | None
    after_step: Callable[[int], object] | None
    validation: Validation | None


class Schedule:
    """The scheduler and the scaler that a job's loops move on."""

    def __init__(self, scheduler: Any, scaler: Any, is_elastic: bool) -> None:
        if isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
            raise UsageError("slots() cannot step a ReduceLROnPlateau, which needs a metric.")
        if is_elastic and scaler is not None and not hasattr(scaler, "_advance"):
            raise UsageError("the scaler of an elastic job must be a shardstep.GradScaler.")
        self.scheduler = scheduler
        self.scaler = scaler
        self._is_elastic = is_elastic
        # An elastic job undoes what the body does after step(). In a fixed job that stands, and a
        # scheduler that the body has stepped is left alone.
        self.watches_body = scheduler is not None and not is_elastic
        self._before_body: object = None
        self._was_stepped = False

    def _position(self) -> object:
        if hasattr(self.scheduler, "last_epoch"):
            return self.scheduler.last_epoch
        return _state_codec.encode(self.scheduler.state_dict(), "slots.scheduler")

    def before_body(self) -> None:
        if self.watches_body:
            self._before_body, self._was_stepped = self._position(), False

    def state_dict(self) -> bool:
        """Whether the body has stepped the scheduler, for a checkpoint that it then takes."""
        has_moved = self._before_body is not None and self._before_body != self._position()
        return self._was_stepped or has_moved

    def load_state_dict(self, was_stepped: bool) -> None:
        self._was_stepped = was_stepped

    def advance(self, skipped: bool) -> None:
        is_done = self.state_dict()
        self._before_body, self._was_stepped = None, False
        if self.scheduler is not None and not is_done:
            # Or it warns a worker that has just joined that the optimizer has never stepped.
            self.scheduler.optimizer._opt_called = True
            self.scheduler.step()
        if self.scaler is not None and self._is_elastic:
            self.scaler._advance(skipped)


class Driver:
    """One loop over ``Job.slots()`` or ``Job.loader()``."""

    def __init__(
        self,
        core: _core.WorkerCore,
        schedule: Schedule,
        hooks: Hooks,
        evaluating: Callable[[], contextlib.AbstractContextManager[None]],
        options: LoaderOptions,
    ) -> None:
        self._core = core
        self._schedule = schedule
        self._hooks = hooks
        self._evaluating = evaluating
        self._options = options
        # Only while a validation lasts.
        self._validation_batches: Prefetcher | None = None

    def run(
        self, plan: _core.LoopPlan, data: IndexedBatches | StreamBatches | None = None
    ) -> Iterator[Any]:
        """Yields each slot's batch, or without `data` the step and the slot."""
        core = self._core
        plan.has_after_step = self._hooks.after_step is not None
        if (validation := self._hooks.validation) is not None:
            plan.validation_batches = batch_count(validation)
            plan.validate_every = validation.every or 0
        with contextlib.ExitStack() as stack:
            if data is not None:
                stack.callback(data.close)
                data.describe(plan)
            end = core.begin_loop(plan)
            stack.callback(self._end_validation)
            if data is None:
                stack.callback(core.leave_slots)
                yield from self._slots(end)
                return
            batches = stack.enter_context(contextlib.closing(data.begin(end, self._options)))
            stack.callback(core.leave_slots)
            core.set_load_time(batches.load_seconds)
            for step, slot in self._slots(end):
                yield data.take(self._fetch(batches, step * core.slot_count + slot))

    def _fetch(self, batches: Prefetcher, number: int) -> Any:
        batch = batches.get(number, *self._core.lease_pattern())
        self._core.set_load_time(batches.load_seconds)
        return batch

    def _slots(self, end: int) -> Iterator[tuple[int, int]]:
        core, hooks, schedule = self._core, self._hooks, self._schedule
        has_schedule = schedule.scheduler is not None or schedule.scaler is not None
        while (
            lease := core.next_slot(end, schedule.advance if has_schedule else None)
        ) is not None:
            step, slot = lease
            task = core.task()
            if task is _core.LoopTask.VALIDATION and hooks.validation is not None:
                self._validate(hooks.validation, slot)
                continue
            self._end_validation()
            if task is _core.LoopTask.AFTER_STEP and hooks.after_step is not None:
                hooks.after_step(step)
                continue
            if hooks.each_step is not None and core.opens_step(step, slot):
                hooks.each_step(step)
            core.begin_slot()
            schedule.before_body()
            yield lease

    def _validate(self, validation: Validation, number: int) -> None:
        if self._validation_batches is None:
            self._validation_batches = validation_batches(validation, self._core, self._options)
        self._core.begin_slot()
        batch = self._fetch(self._validation_batches, number)
        with self._evaluating():
            validation.evaluate(batch)

    def _end_validation(self) -> None:
        if self._validation_batches is not None:
            self._validation_batches.close()
            self._validation_batches = None
