"""Refuses a DistributedOptimizer that a training framework drives without its adapter.

The framework would wrap the model in DDP, clip each rank's own gradient, or give every rank all
the data. It tells the optimizer nothing of itself, so it is found on the call stack.
"""

import inspect
import weakref

from torch import optim

from ._errors import UsageError

_LIGHTNING = (
    "Lightning",
    "Pass strategy=shardstep.integrations.lightning.ShardstepStrategy() to a lightning.Trainer",
)
# By the module that drives the optimizer: the framework's name, and the way out.
_FRAMEWORKS = {
    "accelerate.optimizer": (
        "Accelerate",
        "Use shardstep.integrations.accelerate.Accelerator in place of accelerate.Accelerator",
    ),
    "transformers.trainer": (
        "Trainer",
        "Use shardstep.integrations.transformers.Trainer in place of transformers.Trainer",
    ),
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
    "lightning.fabric.wrappers": ("Lightning Fabric", "Step it in a loop of your own"),
}

adapted: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()
"""The optimizers that an adapter has taken on."""


def require_adapter(optimizer: optim.Optimizer) -> None:
    """Raises UsageError if the caller runs inside a framework, and not through its adapter."""
    if optimizer in adapted:
        return
    outermost = None  # Trainer steps through Accelerate.
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("shardstep.integrations."):
            return
        outermost = _FRAMEWORKS.get(module, outermost)
        frame = frame.f_back
    if outermost is not None:
        name, way_out = outermost
        raise UsageError(
            f"{name} does not know how a DistributedOptimizer shares gradients and data between "
            f'ranks. {way_out}, or keep the stock optimizer and use the "shardstep" '
            "torch.distributed backend."
        )
