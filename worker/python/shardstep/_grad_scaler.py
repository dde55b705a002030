"""Loss scaling on which all ranks agree."""

from typing import Any

import torch
from torch import optim
from torch.amp.grad_scaler import OptState

from ._errors import UsageError
from ._optimizer import DistributedOptimizer


def _distributed(optimizer: optim.Optimizer) -> DistributedOptimizer:
    if not isinstance(optimizer, DistributedOptimizer):
        raise UsageError(
            f"shardstep.GradScaler was given a {type(optimizer).__name__}. Give it the "
            "DistributedOptimizer."
        )
    return optimizer


class GradScaler(torch.amp.GradScaler):
    """``torch.amp.GradScaler`` for a ``DistributedOptimizer``, with the same arguments.

    An overflow on any rank skips the step and lowers the scale on all of them, as under DDP. In an
    elastic job, also give it to ``job.loader()`` or ``job.slots()`` as ``scaler=``.
    """

    def unscale_(self, optimizer: optim.Optimizer) -> None:
        """Has the next step divide the gradients by the scale.

        If the servers step, ``.grad`` itself changes only after ``average_gradients()``.
        """
        if not self.is_enabled():
            return
        record = self._per_optimizer_states[id(optimizer)]
        if record["stage"] is not OptState.READY:
            raise UsageError("unscale_() or step() was already called since the last update().")
        distributed = _distributed(optimizer)
        schedule = distributed.job._schedule
        if distributed._worker_core.is_elastic and not (schedule and schedule.scaler is self):
            raise UsageError(
                "in an elastic job, give the scaler to slots() or loader() as scaler=."
            )
        distributed._worker_core.unscale(self.get_scale())
        record["stage"] = OptState.UNSCALED

    def step(self, optimizer: optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Steps ``optimizer``, unless a gradient of any rank overflowed. It takes no closure."""
        if not self.is_enabled():
            return optimizer.step(*args, **kwargs)
        if args or "closure" in kwargs:
            raise UsageError("a GradScaler cannot step with a closure. Call backward first.")
        record = self._per_optimizer_states[id(optimizer)]
        if record["stage"] is not OptState.UNSCALED:
            self.unscale_(optimizer)
        result = optimizer.step(**kwargs)
        # The stock update() reads this, and so follows the job's verdict.
        overflow = torch.tensor(float(_distributed(optimizer).job.skipped))
        record["found_inf_per_device"] = {overflow.device: overflow}
        record["stage"] = OptState.STEPPED
        return result

    def _advance(self, overflowed: bool) -> None:
        """As update(), for a step that an elastic job has taken."""
        if state := self.state_dict():
            clean_steps = 0 if overflowed else state["_growth_tracker"] + 1
            grows = clean_steps == state["growth_interval"]
            factor = (
                state["backoff_factor"] if overflowed else state["growth_factor"] if grows else 1
            )
            scale = torch.tensor(state["scale"] * factor, dtype=torch.float32)
            state["scale"] = scale.item() if scale.isfinite() else state["scale"]
            self.load_state_dict(state | {"_growth_tracker": 0 if grows else clean_steps})
