"""What the LocalSteps callbacks share."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn, optim

from .. import _frameworks
from .._errors import UsageError
from .._job import Job
from .._optimizer import DistributedOptimizer


class Synchronizer:
    """One training run's place in a job of local steps. The framework keeps its own optimizers.

    All the ranks of the run are one worker.
    """

    def __init__(self, model: nn.Module, options: Mapping[str, Any]) -> None:
        if options.get("mode", "local") != "local":
            raise UsageError(f'LocalSteps has mode="local", and was given {options["mode"]!r}.')
        is_group = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        settings = {"mode": "local", "island": dist.group.WORLD if is_group else None, **options}
        self._optimizer = DistributedOptimizer(model, optim.SGD([{"params": []}]), **settings)
        _frameworks.adapted.add(self._optimizer)
        self._steps_scheduled = 0

    @property
    def job(self) -> Job:
        return self._optimizer.job

    def step(self) -> None:
        """Follows each step of the framework's optimizer."""
        before = self.job.step
        self._optimizer.step()
        if self.job.step < before:
            warnings.warn(
                f'job "{self.job.name}" has gone back from step {before} to {self.job.step}, '
                "and the framework's schedule and count of steps cannot. So this run will end "
                "that much short. Start it again to follow the job.",
                stacklevel=2,
            )

    def catch_up(self, framework_step: int, schedulers: Iterable[Any]) -> None:
        """Steps the schedulers for the steps that the job has taken without this worker."""
        missed = self.job.step - framework_step - self._steps_scheduled
        if missed <= 0:
            return
        self._steps_scheduled += missed
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")
            for scheduler in schedulers:
                if isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
                    continue
                for _ in range(missed):
                    scheduler.step()

    def close(self, error: BaseException | None = None) -> None:
        self._optimizer.__exit__(None if error is None else type(error), error, None)
