"""Wraps a framework's optimizer for one training run, and hands it back afterwards."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn, optim

from .. import _frameworks, _job
from .._errors import UsageError
from .._optimizer import DistributedOptimizer


def require_world_size(world_size: int, way_out: str) -> None:
    """Refuses a framework that would split the data for fewer ranks than were launched."""
    try:
        launched = _job.world_size()
    except UsageError:  # A framework that starts its own processes sets only some variables.
        return
    if launched not in (1, world_size):
        raise UsageError(
            f"{launched} workers were launched, and the framework would split the data between "
            f"{world_size}. {way_out}"
        )


class OptimizerWrapper:
    """Wraps optimizers so that they start from the weights that `model` has now.

    A job that the servers have a checkpoint of resumes from it. But a framework places its data,
    scheduler and step count by its own checkpoint, so that one must decide the weights too.
    """

    def __init__(
        self, model: nn.Module, rank: int, world_size: int, options: Mapping[str, Any]
    ) -> None:
        self._model = model
        self._options = {**options, "rank": rank, "world_size": world_size}
        shared = [
            p for p in model.parameters() if p.requires_grad or not options.get("local_frozen")
        ]
        tensors = [*shared, *model.buffers()] if rank == 0 else []
        self._weights = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]

    def wrap(self, optimizer: optim.Optimizer, index: int) -> DistributedOptimizer:
        """`index` counts the script's optimizers, each of which is a job of its own."""
        state: dict[str, Any]
        if isinstance(optimizer, DistributedOptimizer):
            state = optimizer.state_dict() | {"state": {}} if optimizer.job.resumed else {}
        else:
            state = optimizer.state_dict()
            state["param_groups"] = copy.deepcopy(state["param_groups"])
            optimizer = DistributedOptimizer(self._model, optimizer, **self._options_of(index))
        _frameworks.adapted.add(optimizer)
        if optimizer.job.resumed:
            self._start_over(optimizer, state)
        return optimizer

    def _options_of(self, index: int) -> dict[str, Any]:
        name = self._options.get("name", "")
        return self._options | {"name": f"{name}{index or ''}"}

    def _start_over(self, optimizer: DistributedOptimizer, state: dict[str, Any]) -> None:
        job = optimizer.job
        if job.rank == 0:
            warnings.warn(
                f'job "{job.name}" takes the weights and optimizer state of this script, and not '
                f"those of step {job.step} on the servers: a framework resumes from its own "
                "checkpoints.",
                stacklevel=2,
            )
        with torch.no_grad():
            for tensor, values in self._weights:
                tensor.copy_(values)
        optimizer._worker_core.disown_resumption()
        job.push_weights()
        optimizer.load_state_dict(state)


def unwrap(optimizer: DistributedOptimizer, error: BaseException | None = None) -> optim.Optimizer:
    """Closes the job, or fails it with `error`, and returns the stock optimizer.

    Frameworks save and train on after a run. So rank 0, which is the one that saves and that a
    next job starts from, keeps the servers' state, on the CPU.
    """
    stock: optim.Optimizer = optimizer._stock
    if error is not None:
        optimizer.__exit__(type(error), error, error.__traceback__)
        return stock
    keeps_state = optimizer.job.step_on == "servers" and optimizer.job.rank == 0
    state = optimizer.state_dict()["state"] if keeps_state else {}
    optimizer.close()
    parameters = [p for group in stock.param_groups for p in group["params"]]
    stock.state.update({parameters[index]: values for index, values in state.items()})
    return stock
